"""Server-sent events, split as bytes: a split of text would also break lines at U+2028."""


class EventParser:
    def __init__(self) -> None:
        self._line = bytearray()
        self._data: list[bytes] = []
        self._after_return = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of each event that this chunk completes. Comments are no events."""
        lines = chunk.removeprefix(b"\n" if self._after_return else b"").splitlines(keepends=True)
        self._after_return = chunk.endswith(b"\r") if chunk else self._after_return
        events = []
        for piece in lines:
            self._line += piece
            if not piece.endswith((b"\r", b"\n")):
                break
            line = bytes(self._line).removeprefix(b"\xef\xbb\xbf").rstrip()
            self._line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:].lstrip())
            elif not line:
                if data := b"\n".join(self._data):
                    events.append(data)
                self._data.clear()
        return events
