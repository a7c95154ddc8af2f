"""Keeps the tools from writing what the model was shown in place of a file's real text."""

from collections import Counter

from agent_service.tools.tool import ToolError
from workcell._server.masking import MASK

LINE_CUT = "[the line goes on; see the rest with a command]"

_THE_WORD_ITSELF = f"If you do mean that word, spell it '[''{MASK[1:]}' in a bash command."
MASK_WRITTEN = (
    f"Nothing was written. {MASK} is how a secret is shown to you, and writing it would store that "
    "word in place of the real value. Use edit_file on the text around the value, or copy the "
    f"value with a command. {_THE_WORD_ITSELF}"
)
MASK_IN_COMMAND = (
    f"Nothing was run. {MASK} is how a secret is shown to you, and the command would get that word "
    "in place of the real value. Have it read the value from where that is, as with cp or sed. "
    f"{_THE_WORD_ITSELF}"
)
_CUT_WRITTEN = (
    "Nothing was written. Your text has a line that read_file cut short, so the rest of that line "
    "would be lost. Use edit_file."
)
MASK_NOT_FOUND = (
    f"{MASK} is how a secret is shown to you, and the file has the real value "
    "there. Choose an old_string that leaves it out."
)


def refuse_placeholders(old: str, new: str, *, has_secrets: bool) -> None:
    """`old` is the real text that `new` replaces. A placeholder that is really in it may stay."""
    if has_secrets and _lines_with(MASK, new) - _lines_with(MASK, old):
        raise ToolError(MASK_WRITTEN)
    for line in _lines_with(LINE_CUT, new) - _lines_with(LINE_CUT, old):
        if line.endswith(LINE_CUT):
            raise ToolError(_CUT_WRITTEN)


def _lines_with(placeholder: str, text: str) -> Counter[str]:
    return Counter(line.strip() for line in text.splitlines() if placeholder in line)
