"""The commands that have an exec_id, remembered across pauses so that none runs twice."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import suppress

from .execution import Command
from .frames import TYPE_CHECKING, RpcError
from .ledger import Ledger

if TYPE_CHECKING:
    from sandbox_service import messages

# Past any of these, the oldest finished commands lose their output, and keep their exit.
_MAX_KEPT_DISK_BYTES = 256 << 20
_MAX_KEPT_MEMORY_BYTES = 4 << 20
# The least that one output counts for, which bounds their number and their descriptors.
_MIN_DISK_CHARGE_BYTES, _MIN_MEMORY_CHARGE_BYTES = 2 << 20, 4096
_MAX_REMEMBERED_EXITS = 20_000
_KILLED_CODE = 128 + signal.SIGKILL


class History:
    def __init__(self, ledger: Ledger, new_tag: Callable[[], int], ended_by: str) -> None:
        """`ended_by` is the exit reason of those that were running when the last guest ended."""
        self._ledger = ledger
        self._new_tag = new_tag
        self._ended_by = ended_by
        self._known: dict[str, tuple[str, int]] = {}  # Each id's fingerprint and tag.
        self._running: dict[str, Command] = {}
        self._finished: dict[str, Command] = {}
        self._exits: dict[str, tuple[messages.Exit, int]] = {}  # With the size of a lost output.
        self._kept_disk_bytes = self._kept_memory_bytes = 0
        for name, noted in ledger.take("command", self._to_remember).items():
            with suppress(ValueError, TypeError):
                self._recall(name, *noted)

    def __contains__(self, name: str) -> bool:
        return name in self._known

    def require(self, name: str) -> int:
        """Gives the command's tag."""
        if name not in self._known:
            message = (
                f"This sandbox has run no command with the exec_id {name!r}. "
                "To start one, give a command that is not empty, or argv."
            )
            raise RpcError("NOT_FOUND", "EXEC_NOT_FOUND", message)
        return self._known[name][1]

    def check_repeat(self, name: str, fingerprint: str) -> None:
        if self._known[name][0] != fingerprint:
            message = f"The exec_id {name!r} belongs to another command. Choose a new one."
            raise RpcError("ALREADY_EXISTS", "EXEC_ID_IN_USE", message)

    def start(self, name: str, fingerprint: str, start: Callable[[], Command]) -> Command:
        """Notes it first, since a crash may come at any moment after it has started."""
        self._ledger.note("command", name, [fingerprint])
        command = self._running[name] = start()
        self._known[name] = fingerprint, command.tag
        return command

    def retire(self, name: str) -> None:
        command = self._finished[name] = self._running.pop(name)
        self._ledger.note("command", name, self._summary(name))
        self._charge(command, 1)
        while len(self._finished) > 1 and (
            self._kept_disk_bytes > _MAX_KEPT_DISK_BYTES
            or self._kept_memory_bytes > _MAX_KEPT_MEMORY_BYTES
        ):
            oldest = next(iter(self._finished))
            evicted = self._finished.pop(oldest)
            self._charge(evicted, -1)
            assert evicted.exit
            self._exits[oldest] = evicted.exit, evicted.output.size
        while len(self._exits) > _MAX_REMEMBERED_EXITS:
            oldest = next(iter(self._exits))
            del self._exits[oldest], self._known[oldest]

    def with_output(self, name: str) -> Command | None:
        return self._running.get(name) or self._finished.get(name)

    def exit_without_output(self, name: str, offset: int) -> messages.Exit:
        ended, size = self._exits[name]
        return {**ended, "dropped_bytes": ended["dropped_bytes"] + max(0, size - offset)}

    def _to_remember(self) -> Iterator[tuple[str, list[object]]]:
        return ((name, self._summary(name)) for name in self._known)

    def _summary(self, name: str) -> list[object]:
        """The arguments of `_recall`."""
        command = self.with_output(name)
        ended, size = (command.exit, command.output.size) if command else self._exits[name]
        ending = [ended["code"], ended["reason"], size + ended["dropped_bytes"]] if ended else []
        return [self._known[name][0], *ending]

    def _recall(
        self,
        name: str,
        fingerprint: str,
        code: int = _KILLED_CODE,
        reason: str = "",
        size: int = 0,
    ) -> None:
        """A command from before a pause, which ended it if nothing else had."""
        ended: messages.Exit = {
            "code": int(code),
            "reason": str(reason or self._ended_by),
            "seconds": 0.0,
            "cpu_seconds": 0.0,
            "peak_memory_bytes": 0,
            "dropped_bytes": 0,
        }
        self._exits[name] = ended, int(size)
        self._known[name] = fingerprint, self._new_tag()

    def _charge(self, command: Command, sign: int) -> None:
        output = command.output
        self._kept_memory_bytes += sign * max(output.memory_bytes, _MIN_MEMORY_CHARGE_BYTES)
        if output.disk_bytes:
            self._kept_disk_bytes += sign * max(output.disk_bytes, _MIN_DISK_CHARGE_BYTES)
