"""Gives each fresh sandbox the setup and the toolchains that its files call for."""

import posixpath
import shlex
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar
from urllib.parse import unquote

from agent_service.interruptions import TaskFailedError
from agent_service.journal.journal import Journal
from agent_service.journal.metadata import Detection, EventMetadata
from agent_service.workspace.detection.project import Demands, SetupChoice
from agent_service.workspace.detection.survey import choose_for, describe, programs_in
from agent_service.workspace.patches import read_patch
from agent_service.workspace.provision import Provisioner, Untouched
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError

T = TypeVar("T")


@dataclass(frozen=True)
class Chosen(Untouched):
    setup: SetupChoice
    """What is to run here: the detected commands, and then the caller's own."""


class PatchedSetupError(Exception):
    """The setup fails with the agent's changes. The message is for the agent."""


class _OtherToolchainsError(Exception):
    def __init__(self, toolchains: list[str]) -> None:
        self.toolchains = toolchains


class Chooser:
    def __init__(
        self, journal: Journal, request: pb.RunTaskRequest, provisioner: Provisioner
    ) -> None:
        self._journal = journal
        self._state = journal.state
        self._request = request
        self._provisioner = provisioner

    async def with_chosen(
        self,
        purpose: str,
        work: Callable[[Chosen], Awaitable[T]],
        *,
        offline: bool = False,
        for_patch: bool = False,
    ) -> T:
        """The files are untouched, even if the choice is `for_patch`.

        Only a sandbox can read them, so if they ask for other toolchains, a second one takes over.
        """

        async def attempt(toolchains: list[str]) -> T:
            async def choose_and_work(fresh: Untouched) -> T:
                chosen = await self.choose(fresh, for_patch=for_patch)
                if chosen.setup.toolchains != toolchains:
                    await self._provisioner.release(fresh.sandbox)
                    raise _OtherToolchainsError(chosen.setup.toolchains)
                return await work(chosen)

            try:
                return await self._provisioner.with_untouched(
                    purpose, choose_and_work, offline=offline, toolchains=toolchains
                )
            except InvalidArgumentError as error:
                if error.reason not in ("PACKAGE_NOT_FOUND", "SANDBOX_REFUSED") or not toolchains:
                    raise
                raise self._unavailable(toolchains, error) from None

        try:
            return await attempt(self._state.detection.toolchains if self._state.detection else [])
        except _OtherToolchainsError as other:
            return await attempt(other.toolchains)

    def _unavailable(self, toolchains: list[str], error: InvalidArgumentError) -> Exception:
        problem = f"the project asks for {', '.join(toolchains)}, which can't be installed."
        if self._state.detection and toolchains != self._state.detection.toolchains:
            return PatchedSetupError(f"With your changes, {problem}\n{error.message}")
        return TaskFailedError(
            error.reason,
            f"By its manifests, {problem} Name an image or other toolchains in `sandbox` (--image, "
            f"--toolchain).\n{error.message}",
        )

    async def choose(self, fresh: Untouched, *, for_patch: bool) -> Chosen:
        setup = SetupChoice()
        if self._request.detect_setup:
            setup = await self._for_untouched(fresh)
            if for_patch and self._state.files:
                setup = await self._for_patched(fresh, setup)
        setup.steps += self._request.setup
        return Chosen(fresh.sandbox, fresh.purpose, fresh.base, setup)

    async def _for_untouched(self, fresh: Untouched) -> SetupChoice:
        known = self._state.detection
        programs = known.programs if known else await programs_in(fresh.sandbox)
        choice = await choose_for(fresh.sandbox, fresh.base, programs, self._request.sandbox)
        if not known:
            detection = Detection(
                programs=programs, toolchains=choice.toolchains, command_count=len(choice.commands)
            )
            briefing = self._journal.masker.text(_briefing(choice))
            await self._journal.append(
                pb.Event(setup_detected=describe(choice)),
                EventMetadata(key="detected", detection=detection, briefing=briefing),
            )
        return choice

    async def _for_patched(self, fresh: Untouched, original: SetupChoice) -> SetupChoice:
        assert self._state.detection
        patch = partial(read_patch, self._journal, self._state.files)
        patched = await fresh.sandbox.apply_patch(fresh.base, patch, snapshot_only=True)
        programs = self._state.detection.programs
        demands = Demands(builds=True, current_locks=self._locks_at_stake(original))
        choice = await choose_for(fresh.sandbox, patched, programs, self._request.sandbox, demands)
        if damage := _damage(original, choice):
            failure = f"echo {shlex.quote(damage)} >&2; exit 1"
            choice = replace(original, installers=[], steps=[failure])
        if describe(choice) != describe(original):
            choice.is_patched = True
            metadata = EventMetadata(key=f"{fresh.purpose}-detected")
            await self._journal.append(pb.Event(setup_detected=describe(choice)), metadata)
        return choice

    def _locks_at_stake(self, original: SetupChoice) -> set[str]:
        """Those that the patch could outdate. One that the first setup rewrote was so already."""
        changed = {posixpath.basename(unquote(path)) for path in self._state.files}
        rewritten = self._state.setup_record.written if self._state.setup_record else []
        return {
            lock
            for manifest, lock in original.locks.items()
            if lock and lock not in rewritten and changed & {manifest, lock}
        }


def _damage(original: SetupChoice, patched: SetupChoice) -> str:
    """What the patch broke that the new choice would work around, and so hide from the verdict."""
    if broken := [path for path in patched.broken if path not in original.broken]:
        return f"Not valid: {', '.join(broken)}"
    for manifest, lock in patched.locks.items():
        if not lock and (lost := original.locks.get(manifest)):
            return f"{lost} is gone. Put it back: run_setup with update_lock_files updates it."
    return ""


def _briefing(choice: SetupChoice) -> str:
    if not choice.commands:
        return ""
    return "\n".join(
        [
            "The set-up is chosen from the project's manifests, and is chosen again with your "
            "changes. For now it is:",
            *(f"- {command}" for command in choice.commands),
        ]
    )
