"""Inspect's own checks of a sandbox."""

import pytest
from dago_sandbox.inspect import DagoConfig, DagoSandboxEnvironment
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from lab import HOST

NEED_A_SECOND_USER = ["test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"]


@pytest.fixture
async def sandbox_env(request):
    if request.node.originalname in NEED_A_SECOND_USER:
        request.applymarker(pytest.mark.xfail(raises=SandboxUserUnsupportedError, strict=True))
    config = DagoConfig(hosts=[HOST] if HOST else [])
    environments = await DagoSandboxEnvironment.sample_init("checks", config, {})
    yield environments["default"]
    await DagoSandboxEnvironment.sample_cleanup("checks", config, environments, False)
