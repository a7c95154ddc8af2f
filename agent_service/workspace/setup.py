"""Runs the caller's setup: as it was given on untouched files, and contained on the agent's."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import EventMetadata, SetupRecord
from agent_service.text import QUOTED_CHARS, head_and_tail
from agent_service.workspace.changes import Changes, Kind, path_name
from agent_service.workspace.choosing import Chosen, PatchedSetupError
from agent_service.workspace.commands import CommandResult, run_command
from agent_service.workspace.package_managers import configured_urls
from agent_service.workspace.patches import read_patch
from agent_service.workspace.provision import command_limit
from agent_service.workspace.sandbox_client import SandboxHandle
from workcell._common.network_advice import network_causes, unlisted_hosts
from workcell._server.credentials import parse_credentials
from workcell._server.hosts import canonical_host
from workcell._server.masking import Masker
from workcell._server.offloading import offload
from workcell.agent import v1 as pb
from workcell.sandbox import v1 as sandbox_pb

MAX_HOSTS = 200
OVERLAP_BYTES = 64 * 1024
EXPIRED_TOKEN = (
    "If an inherited token has expired, send a fresh one in setup_secrets or credentials."
)
KILLED_PROCESSES = (
    "The processes that the set-up left running were killed, because they could reveal "
    "setup_secrets. Start a server with `services` instead."
)


def describe_failure(run: pb.CommandRun) -> str:
    return f"With your changes, the set-up command `{run.command}` failed:\n{run.output}"


@dataclass(frozen=True)
class SetupOutcome:
    snapshot: str
    """The one after the setup, which has none of its changes."""
    record: SetupRecord | None = None
    """If the run was tracked."""


class Setup:
    def __init__(self, journal: Journal, request: pb.RunTaskRequest) -> None:
        self._journal = journal
        self._state = journal.state
        self._request = request
        self._hosts = [*request.sandbox.allowed_hosts, *request.setup_allowed_hosts]

    @property
    def command_count(self) -> int:
        """On the untouched workspace."""
        detection = self._state.detection
        return len(self._request.setup) + (detection.command_count if detection else 0)

    @property
    def may_reach_any_host(self) -> bool:
        return "*" in self._hosts

    @property
    def loses_by_containment(self) -> bool:
        return bool(self.command_count and (self._request.setup_secrets or self._hosts))

    async def run(self, fresh: Chosen, *, track: bool = False) -> SetupOutcome:
        """The task's first run is always tracked, and its record is the one in the journal."""
        is_first = not self._state.setup_record
        if track := track or is_first:
            await fresh.sandbox.track_files()
        last, ran, hosts = await self._run_as_given(fresh)
        if not ran.passed:
            await self._report(fresh, last, ran, EventMetadata())
            raise self._failure(fresh.setup.commands[last], ran)
        use = await fresh.sandbox.file_use() if track else None
        after = await fresh.sandbox.snapshot(
            new_files=sandbox_pb.NEW_FILES_EXCLUDE_CHANGES, operation_id="prepared"
        )
        record = _record(use, after.excluded_paths, hosts, fresh.setup.read) if use else None
        metadata = EventMetadata(setup_record=record if is_first else None)
        if record and ran.exit.killed_descendants:
            record.killed_processes = True
            # Later, the first message is no longer the last.
            if is_first and not self._state.spending.steps:
                metadata.briefing = KILLED_PROCESSES
        await self._report(fresh, last, ran, metadata)
        return SetupOutcome(after.snapshot_id, record)

    def is_independent_of(self, fresh: Chosen, changes: Changes) -> bool:
        """Whether the first setup read nothing that differs. It may have looked for any name."""
        if not fresh.setup.commands or not changes.kinds:
            return True
        record = self._state.setup_record
        return (
            record is not None
            and not fresh.setup.is_patched
            and record.reads is not None
            and all(kind is Kind.EDITED for kind in changes.kinds.values())
            and not {".git", *changes.kinds}.intersection(record.reads)
        )

    async def run_with_placeholders(self, fresh: Chosen, changes: Changes) -> bool:
        """Runs it as given, with zeros in place of the changed files, and says if none was read.

        Its result is then the one that the patched files would give, and it ran none of their code.
        """
        if not fresh.setup.commands:
            return True
        await fresh.sandbox.track_files(fresh.base, changes.to)
        last, ran, _ = await self._run_as_given(fresh)
        use = await fresh.sandbox.file_use()
        is_independent = not changes.kinds or (
            use.reads_complete and not {b".git", *changes.raw_paths}.intersection(use.read_paths)
        )
        record = self._state.setup_record
        doubted = (
            record.model_copy(update={"reads": None}) if record and not is_independent else None
        )
        await self._report(fresh, last, ran, EventMetadata(setup_record=doubted))
        if is_independent and not ran.passed:
            raise self._failure(fresh.setup.commands[last], ran)
        return is_independent

    async def download_hosts(self, fresh: Chosen) -> list[str]:
        """The hosts for `run_contained`. Call it before the patch can change any configuration."""
        if not self.may_reach_any_host:
            return self._hosts
        request, record, initial = self._request, self._state.setup_record, self._state.initial
        credentials = [*request.credentials, *request.sandbox.credentials]
        found = [parse_credentials([each])[0].host for each in credentials]
        if initial.base_is_patched:
            found += initial.trusted_hosts
        else:
            found += [
                *(record.hosts if record else ()),
                *await self.configured_hosts(fresh.sandbox, fresh.setup.commands),
            ]
        named = [host for host in self._hosts if host != "*"]
        return list(dict.fromkeys(filter(None, [*named, *found])))[: max(MAX_HOSTS, len(named))]

    async def configured_hosts(
        self, sandbox: SandboxHandle, detected: Sequence[str] = ()
    ) -> list[str]:
        urls = await configured_urls(sandbox, self._request.setup, detected)
        return list(dict.fromkeys(filter(None, map(_host_of, urls))))[:MAX_HOSTS]

    async def refuse_copied_secrets(self) -> None:
        """The agent can read what the first setup wrote, and a download's URL could carry it."""
        if not (self._request.setup_secrets and self._hosts):
            return
        masker, rest = Masker(self._request.setup_secrets.values()), b""
        async for piece in read_patch(self._journal, self._state.files):
            text = rest + piece
            added = b"\n".join(line[1:] for line in text.split(b"\n") if line.startswith(b"+"))
            if await offload(masker.spans, added.decode(errors="replace")):
                raise PatchedSetupError(
                    "Your changes hold the value of one of the set-up's secrets, so the set-up "
                    "can't run on them. Remove it."
                )
            rest = text[-OVERLAP_BYTES:]

    async def run_contained(
        self,
        fresh: Chosen,
        hosts: list[str],
        metadata: EventMetadata,
        commands: Sequence[str] = (),
    ) -> None:
        """With no secrets, and only downloads. `commands` stand in for the setup's own."""
        stage = "locks" if commands else "setup"
        for number, command in enumerate(commands or fresh.setup.commands, 1):
            execution = self._execution(f"{fresh.purpose}-{stage}-{number}", command)
            execution.allowed_hosts.extend(hosts)
            execution.downloads_only = True
            ran = await run_command(self._journal, fresh.sandbox, execution)
            report = ran.report(command)
            keyed = metadata.model_copy(update={"key": execution.exec_id})
            await self._journal.append(pb.Event(setup=report), keyed)
            if not ran.passed:
                raise PatchedSetupError(describe_failure(report))

    async def _run_as_given(self, fresh: Chosen) -> tuple[int, CommandResult, list[str]]:
        """Gives the last command that ran, which is yet to be reported, and the hosts reached.

        Its `killed_descendants` stands for the earlier commands' too.
        """
        commands, hosts, killed = fresh.setup.commands, list[str](), False
        for index, command in enumerate(commands):
            execution = self._execution(f"{fresh.purpose}-setup-{index + 1}", command)
            if self._state.initial.base_is_patched:
                execution.allowed_hosts.extend(await self.download_hosts(fresh))
                execution.downloads_only = True
            else:
                execution.env.update(self._request.setup_secrets)
                execution.allowed_hosts.extend(self._hosts)
            ran = await run_command(self._journal, fresh.sandbox, execution)
            hosts += ran.exit.reached_hosts
            ran.exit.killed_descendants = killed = killed or ran.exit.killed_descendants
            if not ran.passed or index + 1 == len(commands):
                break
            await self._report(fresh, index, ran, EventMetadata())
        return index, ran, list(dict.fromkeys(hosts))[:MAX_HOSTS]

    def _execution(self, key: str, command: str) -> sandbox_pb.ExecRequest:
        return sandbox_pb.ExecRequest(
            exec_id=key,
            command=command,
            credentials=self._request.credentials,
            # A process that outlived the setup would keep its secrets readable in /proc.
            kill_descendants=bool(self._request.setup_secrets),
            timeout=command_limit(self._request.setup_timeout),
        )

    async def _report(
        self, fresh: Chosen, index: int, ran: CommandResult, metadata: EventMetadata
    ) -> None:
        metadata.key = f"{fresh.purpose}-setup-{index + 1}"
        await self._journal.append(
            pb.Event(setup=ran.report(fresh.setup.commands[index])), metadata
        )

    def _failure(self, command: str, ran: CommandResult) -> TaskFailedError:
        remedy = "Correct the command, or use an image that has what it needs."
        if ran.exit.reason == sandbox_pb.EXIT_REASON_TIMEOUT:
            remedy = "Raise setup_timeout."
        elif ran.exit.reason != sandbox_pb.EXIT_REASON_EXITED:
            remedy = "Raise the sandbox's limits."
        elif (causes := network_causes(ran.exit, ran.output)) and not unlisted_hosts(ran.exit):
            remedy = causes[0]
        elif ran.exit.refused_hosts or not self._hosts:
            remedy += " If it needs the network, name its hosts in setup_allowed_hosts."
        if self._state.initial.base_is_patched and self.loses_by_containment:
            remedy += (
                " This workspace may hold the agent's work, so the set-up gets no setup_secrets, "
                "and may only download. Give the tokens of private registries in `credentials`."
            )
        request = self._request
        if request.continue_task_id and (request.setup_secrets or request.credentials):
            remedy += f" {EXPIRED_TOKEN}"
        if ran.exit.killed_descendants:
            remedy += f" {KILLED_PROCESSES}"
        return TaskFailedError(
            "SETUP_FAILED",
            f"The set-up command `{command}` failed. {remedy}\n"
            + head_and_tail(ran.text(), QUOTED_CHARS),
        )


def _record(
    use: sandbox_pb.ListFileUseResponse,
    left_out: Sequence[str],
    hosts: list[str],
    manifests: list[str],
) -> SetupRecord:
    folders = tuple(path for path in left_out if path.endswith("/"))
    written = map(path_name, [*use.changed_paths, *use.created_paths])
    return SetupRecord(
        reads=sorted({*map(path_name, use.read_paths), *manifests}) if use.reads_complete else None,
        written=[*folders, *(path for path in written if not path.startswith(folders))],
        hosts=hosts,
    )


def _host_of(url: str) -> str | None:
    try:
        return canonical_host(urlsplit(url).hostname or "")
    except ValueError:
        return None
