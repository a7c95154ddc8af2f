"""Which hosts a sandbox reached, and was refused, while each command ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

MAX_REFUSED_HOSTS = 20
MAX_REACHED_HOSTS = 200
# Of the commands that used the network, for a caller that attaches again.
MAX_REMEMBERED_COMMANDS = 64


@dataclass(eq=False)
class Contacts:
    """Dictionaries as ordered sets."""

    reached: dict[str, None] = field(default_factory=dict)
    refused: dict[str, None] = field(default_factory=dict)


class ContactLog:
    def __init__(self) -> None:
        self._recording: list[tuple[str, Contacts]] = []
        self._remembered: dict[str, Contacts] = {}

    def of(self, command_id: str) -> Contacts:
        running = (contacts for name, contacts in self._recording if name == command_id)
        return next(running, None) or self._remembered.get(command_id) or Contacts()

    @contextmanager
    def recording(self, command_id: str) -> Iterator[Contacts]:
        """Every call that attaches to a command adds to the same record."""
        entry = (command_id, contacts := self.of(command_id))
        self._recording.append(entry)
        try:
            yield contacts
        finally:
            self._recording.remove(entry)
            if contacts.reached or contacts.refused:
                self._remembered[command_id] = contacts
                if len(self._remembered) > MAX_REMEMBERED_COMMANDS:
                    del self._remembered[next(iter(self._remembered))]

    def note_reached(self, host: str) -> None:
        for _, contacts in self._recording:
            if len(contacts.reached) < MAX_REACHED_HOSTS:
                contacts.reached[host] = None

    def note_refused(self, host: str) -> None:
        for _, contacts in self._recording:
            if len(contacts.refused) < MAX_REFUSED_HOSTS:
                contacts.refused[host] = None
