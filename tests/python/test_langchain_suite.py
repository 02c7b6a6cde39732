"""LangChain's own suite for a sandbox."""

import pytest
from dago_sandbox import Sandbox
from dago_sandbox.deepagents import DagoSandbox
from lab import HOST
from langchain_tests.integration_tests import SandboxIntegrationTests

# These expect what an earlier deepagents did. Today's does otherwise, for every backend.
RELATIVE = "deepagents' glob now returns absolute paths"
OUTDATED = {
    "test_glob": RELATIVE,
    "test_glob_basic_pattern": RELATIVE,
    "test_glob_hidden_files_explicitly": RELATIVE,
    "test_glob_with_character_class": RELATIVE,
    "test_glob_with_question_mark": RELATIVE,
    "test_glob_with_directories": "deepagents' glob now returns only files",
    "test_write_existing_file_fails": "deepagents' write now replaces a file",
}


@pytest.fixture(autouse=True)
def _outdated(request):
    if reason := OUTDATED.get(request.node.name):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


class TestDago(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        with Sandbox(host=HOST) as box:
            yield DagoSandbox(box)


def test_a_timeout_is_told_to_the_model():
    with Sandbox(host=HOST) as box:
        answer = DagoSandbox(box).execute("[[ a ]] && sleep 90", timeout=1)
    assert answer.exit_code == 124
    assert "timeout" in answer.output
