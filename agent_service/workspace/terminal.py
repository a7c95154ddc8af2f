"""What a terminal of endless width and scrollback would show of a command's output.

Emulators such as pyte have a screen of fixed size, which wraps long lines, and take seconds for a
megabyte. Progress bars need only the few controls that are here.
"""

import re

# A cursor may jump over empty space. This bounds the spaces that all such jumps add.
MAX_PADDING_CHARS = 1_000_000
MAX_ERASED_CHARS = 500

_WITHOUT_EFFECT = re.compile(
    r"\x1b(?:\[[0-9;:]*m|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]+[0-~]|[=>])|\x07|\r(?=\n)"
)
_CONTROL = re.compile(r"[\r\n\x08]|\x1b(?:\[([0-?]*)[ -/]*([@-~])|([78Mc]))")


def render(output: str) -> str:
    output = _WITHOUT_EFFECT.sub("", output)
    if not re.search(r"[\r\x08\x1b]", output):
        return output
    screen, done = _Screen(), 0
    for control in _CONTROL.finditer(output):
        screen.write(output[done : control.start()])
        if control[2]:
            screen.follow(control[2], control[1])
        else:
            screen.follow({"7": "s", "8": "u", "M": "A", "c": "H"}.get(control[3], control[0]), "")
        done = control.end()
    screen.write(output[done:])
    return screen.text()


class _Screen:
    def __init__(self) -> None:
        self._lines: list[str | list[str]] = [""]  # a list once it has been drawn over
        self._row = self._column = 0
        self._saved = (0, 0)
        self._padding = MAX_PADDING_CHARS

    def text(self) -> str:
        return "\n".join(
            line if isinstance(line, str) else "".join(line).rstrip(" ") for line in self._lines
        )

    def write(self, text: str) -> None:
        if not text:
            return
        if not self._column and not self._lines[self._row]:
            self._lines[self._row] = text
        else:
            line = self._cells()
            gap = min(max(self._column - len(line), 0), self._padding)
            self._padding -= gap
            line += " " * gap
            self._column = min(self._column, len(line))
            line[self._column : self._column + len(text)] = text
        self._column += len(text)

    def follow(self, control: str, parameters: str) -> None:
        first = parameters.partition(";")[0][:6]
        number = int(first) if first.isdigit() else 0
        count = number or 1
        match control:
            case "\n":
                if self._row == len(self._lines) - 1:
                    self._lines.append("")
                self._move(self._row + 1, 0)
            case "\r" | "G":
                self._move(self._row, count - 1)
            case "\b" | "D":
                self._move(self._row, self._column - count)
            case "C":
                self._move(self._row, self._column + count)
            case "A" | "F":
                self._move(self._row - count, self._column if control == "A" else 0)
            case "B" | "E":
                self._move(self._row + count, self._column if control == "B" else 0)
            case "s":
                self._saved = (self._row, self._column)
            case "u":
                self._move(*self._saved)
            case "K":
                self._erase_in_line(number)
            case "J" if number == 0:
                self._erase_in_line(0)
                del self._lines[self._row + 1 :]
            case "J" | "H" | "f":  # a new screen starts below, so that nothing earlier is lost
                if self._lines[-1]:
                    self._lines.append("")
                self._move(len(self._lines), 0)

    def _move(self, row: int, column: int) -> None:
        self._row, self._column = min(max(row, 0), len(self._lines) - 1), max(column, 0)

    def _erase_in_line(self, mode: int) -> None:
        line = self._lines[self._row]
        if mode == 2 or not (mode or self._column):
            self._lines[self._row] = ""
        elif mode == 1:
            end = min(self._column + 1, len(line), MAX_ERASED_CHARS)
            self._cells()[:end] = " " * end
        elif self._column < len(line):
            del self._cells()[self._column :]

    def _cells(self) -> list[str]:
        if isinstance(line := self._lines[self._row], str):
            line = self._lines[self._row] = list(line)
        return line
