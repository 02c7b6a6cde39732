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


async def test_what_was_written_for_docker_is_answered_with_the_way_to_do_it(sandbox_env, tmp_path):
    for name, text in [("Dockerfile", "FROM debian\n"), ("compose.yaml", "services: {a: {}}\n")]:
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match="dago image pull"):
            await DagoSandboxEnvironment.task_init("docker", str(tmp_path / name))
    with pytest.raises(OSError, match=r"/app/b.*root=True"):
        await sandbox_env.write_file("/app/b", "")


async def test_inputs_start_at_the_folder_of_the_configuration(tmp_path):
    (tmp_path / "data").write_text("beside")
    (tmp_path / "dago.yaml").write_text("inputs: [data]\n")
    config = str(tmp_path / "dago.yaml")
    environments = await DagoSandboxEnvironment.sample_init("inputs", config, {})
    assert await environments["default"].read_file("data") == "beside"
    await DagoSandboxEnvironment.sample_cleanup("inputs", config, environments, False)
