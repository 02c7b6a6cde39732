"""A backend for LangChain's deepagents: `create_deep_agent(backend=DagoSandbox(box))`."""

from __future__ import annotations

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from ._results import SandboxError
from ._shell import bash, with_notes
from ._sync import Sandbox

ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
    NotADirectoryError: "invalid_path",
    ValueError: "invalid_path",
}


class DagoSandbox(BaseSandbox):
    """Gives an agent `box`, which stays yours to close. Its file tools need python3 inside."""

    def __init__(self, box: Sandbox, *, timeout: int = 30 * 60) -> None:
        """`timeout` is for a command that the model gives none, in seconds."""
        self._box, self._timeout = box, timeout

    @property
    def id(self) -> str:
        return self._box.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """A `timeout` of 0 means none."""
        seconds = self._timeout if timeout is None else timeout
        done = self._box.exec(bash(command), timeout=seconds or None, merge_stderr=True)
        output = (done.stdout + done.stderr).decode(errors="replace")
        # The file tools parse the output of commands that succeed.
        output = with_notes(output, done) if done.exit_status else output
        return ExecuteResponse(output, done.exit_status, done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                self._box.write_file(_absolute(path), content)
            except (OSError, ValueError, SandboxError) as error:
                response.error = ERRORS.get(type(error), str(error))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = [FileDownloadResponse(path) for path in paths]
        for response in responses:
            try:
                response.content = self._box.read_file(_absolute(response.path))
            except (OSError, ValueError, SandboxError) as error:
                response.error = ERRORS.get(type(error), str(error))
        return responses


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(path)
    return path
