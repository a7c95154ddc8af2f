"""Inspect's interface to a sandbox, and the hooks with which it starts and ends them."""

import asyncio
import posixpath
import shlex
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)

from workcell._client.sandbox import Sandbox
from workcell.errors import ConfigurationError, InvalidArgumentError
from workcell.inspect import commands, files
from workcell.inspect.config import CONFIG_FILE, DOCKER_FILES, WorkcellConfig, read_config
from workcell.inspect.session import InspectSettings, Session, sandboxes_of_runs

# Half of a tenant's default quota. `--max-sandboxes` changes it.
DEFAULT_MAX_SANDBOXES = 16
CANNOT_RUN = 126

# A small image has neither useradd nor adduser. A number needs no account.
_ADD_USER = """
set -e
name=${1%%:*} uid=1000
case $name in *[!0-9]*)
  if ! id "$name" >/dev/null 2>&1; then
    while grep -q "^[^:]*:[^:]*:$uid:" /etc/passwd /etc/group; do uid=$((uid + 1)); done
    echo "$name:x:$uid:$uid::/home/$name:/bin/sh" >>/etc/passwd
    grep -q "^$name:" /etc/group || echo "$name:x:$uid:" >>/etc/group
    [ -e "/home/$name" ] || { mkdir -p "/home/$name"; chown "$uid:$uid" "/home/$name"; }
  fi
esac
chown -R -h "$1" "$2"
"""
_DESCRIBE = "pwd && id -u && { id -un || :; }"
# Faults in what a model asked for, which must not fail its sample.
_BAD_INPUT = ("BAD_CWD", "BAD_COMMAND", "BAD_REQUEST")


@dataclass
class _Run:
    """Inspect starts and cleans up each configuration of a run, and they share one session."""

    session: Session
    configurations: int = 0


@sandboxenv(name="workcell")
class WorkcellSandboxEnvironment(SandboxEnvironment):
    _run: ClassVar[_Run | None] = None

    def __init__(
        self, session: Session, sandbox: Sandbox, workdir: str, own_names: list[str], user: str
    ) -> None:
        """`own_names` are the number and the name of the user whom the service runs commands as."""
        super().__init__()
        self.sandbox = sandbox
        """Workcell's own handle, for what Inspect has no call for, such as a checkpoint."""
        self._session, self._workdir = session, workdir
        self._own_names, self._default_user = own_names, user

    @classmethod
    def config_files(cls) -> list[str]:
        return [CONFIG_FILE, *DOCKER_FILES]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> WorkcellConfig:
        return WorkcellConfig(**config)

    @classmethod
    def default_concurrency(cls) -> int:
        return DEFAULT_MAX_SANDBOXES

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        await asyncio.to_thread(read_config, config)
        cls._run = cls._run or _Run(await Session.open())
        cls._run.configurations += 1

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        if not (run := cls._run):
            return
        run.configurations -= 1
        if not run.configurations:
            cls._run = None
            if kept := await run.session.close(keep=not cleanup):
                print(f"Kept: {' '.join(kept)}\nTo remove them: inspect sandbox cleanup workcell")

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        if not cls._run:
            raise ConfigurationError("Call task_init before sample_init, as Inspect does.")
        session, wanted = cls._run.session, await asyncio.to_thread(read_config, config)
        sandbox = await session.create(wanted)
        try:
            workdir, *own_names = await _prepare(sandbox, wanted.user)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await session.delete(sandbox)
            raise
        return {"default": cls(session, sandbox, workdir, own_names, wanted.user)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            own = environment.as_type(cls)
            await own._session.delete(own.sandbox)

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        settings = await asyncio.to_thread(InspectSettings.load)
        if not settings.inspect_server:
            print("WORKCELL_INSPECT_SERVER is not set, and a private service leaves no sandbox.")
            return
        async with settings.client() as client:
            found = [each for each in await sandboxes_of_runs(client) if id in (None, each.id)]
            await asyncio.gather(*(sandbox.delete() for sandbox in found))
        print(f"Removed: {' '.join(each.id for each in found) or 'none'}")

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """A command runs once whatever `timeout_retry` says, and takes none of the host's slots."""
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            done = await commands.run(
                self.sandbox,
                cmd,
                timeout,
                stdin=input or b"",
                cwd=cwd,
                env=env,
                user=self._user_for(user or None),
                # Inspect's limit is for each stream, and the service's for both.
                max_output_bytes=min(2 * limit, commands.MAX_OUTPUT_BYTES),
            )
        except InvalidArgumentError as error:
            if error.reason not in _BAD_INPUT:
                raise
            return ExecResult(False, CANNOT_RUN, "", f"{error.message}\n")
        commands.raise_if_not_executable(done, cmd[0])
        if done.exit.dropped_bytes or max(len(done.stdout), len(done.stderr)) > limit:
            size = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(size, commands.output_text(done)[-limit:])
        stdout, stderr = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
        return ExecResult(done.exit.code == 0, done.exit.code, stdout, stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        await files.write(self.sandbox, self._absolute(file), contents, self._user_for(user))

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        data = await files.read(self.sandbox, self._absolute(file), self._user_for(user))
        return data.decode() if text else data

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        settings = self._session.settings
        if not settings.inspect_server:
            raise NotImplementedError(
                "A private service has no shell. Set WORKCELL_INSPECT_SERVER."
            )
        words = ["workcell", "sandboxes", "shell", self.sandbox.id]
        words += ["--server", settings.inspect_server]
        words += ["--plaintext"] if settings.inspect_plaintext else []
        words += ["--user", name] if (name := self._user_for(user or None)) else []
        return SandboxConnection(type="workcell", command=shlex.join(words))

    def _absolute(self, file: str) -> str:
        return posixpath.join(self._workdir, file)

    def _user_for(self, asked: str | None) -> str:
        """Empty for the sandbox's own user, whom a sandbox without root can't be asked for."""
        if asked == "":
            raise SandboxUserUnsupportedError("The user's name is empty.")
        user = asked or self._default_user
        return "" if user in self._own_names else user


async def _prepare(sandbox: Sandbox, user: str) -> list[str]:
    """Gives the workspace's path, and then the number and any name of the sandbox's own user."""
    described = await commands.run_helper(sandbox, _DESCRIBE, cwd="")
    if described.exit.code:
        raise ConfigurationError(f"The image lacks a basic tool. {commands.output_text(described)}")
    workdir, *names = described.stdout.decode().splitlines()
    if user and (added := await commands.run_helper(sandbox, _ADD_USER, user, workdir)).exit.code:
        raise ConfigurationError(
            f"Can't give the workspace to the user {user}. Name one of the image's, or set "
            f"writable_root so that it can be added. {commands.output_text(added)}"
        )
    return [workdir, *names]
