"""What belongs in a reply's own fields, and comes in its text when a server fails to parse it."""

import json
import re
from collections.abc import Collection
from contextlib import suppress
from itertools import islice

_REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
# Some chat templates write the opening tag into the prompt, so the reply has only the closing one.
_LONE_CLOSING_TAG = re.compile(r"^</think>|</think>(?=\n|\s{0,4}[{\[])", re.MULTILINE)
_FENCE = re.compile(r"^[ \t]{0,8}(?:```|~~~)[^`\n]*$", re.MULTILINE)
_CODE_SPAN = re.compile(r"`[^`\n]{1,500}`")
_CALL_MARKUP = re.compile(
    r"<(?:\w{1,20}:)?(?:tool_calls?|tool_use|function_calls?)>\s{0,20}(?:[<{\[]|[\w.-]{1,64}\s?[<({])"
    r"|<function=[\w.-]{1,64}>|<(?:\w{1,20}:)?invoke name=|\bto=functions\.\w"
    r"|<[|\uff5c](?:tool[_\u2581]call|DSML|python_tag)|\[TOOL_(?:CALLS|REQUEST)\]\s{0,20}[\w\[{]"
)
_NAME = re.compile(r"[\w-]+")
_INPUT_KEYS = {"arguments", "parameters", "args", "input"}
_JSON_START = re.compile(
    r'\{\s{0,40}"(?:name|tool|function|type|id|arguments|parameters|args|input)"'
)
MAX_JSON_STARTS = 16


class InlineReasoning:
    """Parts the reasoning at the start of a streamed text from the rest, wherever it is cut."""

    def __init__(self, *, expect_lone_tag: bool) -> None:
        self.found_lone_tag = False
        self._expect_lone_tag = expect_lone_tag
        self._hidden: list[str] = []
        self._shown: list[str] = []
        self._pending = ""
        self._closing_tag = ""

    @property
    def received(self) -> str:
        return "".join([*self._hidden, *self._shown, self._pending])

    def feed(self, text: str) -> str:
        """The part of the text that can be shown now."""
        if self._shown:
            self._shown.append(text)
            return "" if self._expect_lone_tag else text
        self._pending += text
        while True:
            if tag := self._closing_tag:
                if (end := self._pending.find(tag)) < 0:
                    self._hide(max(0, len(self._pending) - len(tag)))
                    return ""
                self._hide(end + len(tag))
                self._closing_tag = ""
            start = self._pending.lstrip()
            if self._hidden:
                self._hide(len(self._pending) - len(start))
            if opening := next(filter(start.startswith, _REASONING_TAGS), None):
                self._closing_tag, self._expect_lone_tag = _REASONING_TAGS[opening], False
            elif any(each.startswith(start) for each in _REASONING_TAGS):
                return ""
            else:
                self._shown, self._pending = [self._pending], ""
                return "" if self._expect_lone_tag else self._shown[0]

    def finish(self, *, may_have_lone_tag: bool) -> tuple[str, str, str]:
        """The reasoning with its tags, the text, and the end of that text which was held back."""
        if self._closing_tag:
            return self.received, "", ""
        reasoning, text = "".join(self._hidden), "".join([*self._shown, self._pending])
        if may_have_lone_tag and not reasoning and "</think>" in text:
            tag = _LONE_CLOSING_TAG.search(_outside_code(text))
            if tag and "<think>" not in text[: tag.start()]:
                rest = text[tag.end() :].lstrip()
                reasoning, text = text[: len(text) - len(rest)], rest
                self.found_lone_tag = True
        return reasoning, text, text if self._expect_lone_tag else self._pending

    def _hide(self, length: int) -> None:
        self._hidden.append(self._pending[:length])
        self._pending = self._pending[length:]


def is_written_call(text: str, tool_names: Collection[str]) -> bool:
    """Whether a reply tries to call a tool, as opposed to showing or discussing such a call."""
    prose, parts = _outside_code(text), _FENCE.split(text)
    if _CALL_MARKUP.search(prose) or _has_json_call(text, prose, tool_names):
        return True
    if len(parts) == 1 or len(parts) % 2 == 0 or parts[-1].strip():
        return False
    last_code = parts[-2]
    if not _CALL_MARKUP.search(last_code):
        return _has_json_call(last_code, last_code, tool_names)
    is_only_code = len(parts) == 3 and not parts[0].strip()
    return is_only_code or not set(_NAME.findall(last_code)).isdisjoint(tool_names)


def _has_json_call(text: str, searched: str, tool_names: Collection[str]) -> bool:
    """`searched` is the text with spaces where no call may start."""
    for start in islice(_JSON_START.finditer(searched), MAX_JSON_STARTS):
        with suppress(ValueError, RecursionError):
            value, _ = json.JSONDecoder(strict=False).raw_decode(text, start.start())
            match value:
                case {"name": str(name)} | {"tool": str(name)} | {"function": str(name)}:
                    if name in tool_names and not _INPUT_KEYS.isdisjoint(value):
                        return True
    return False


def _outside_code(text: str) -> str:
    """The text with spaces in place of its Markdown code, so that positions stay the same."""
    pieces, position = [], 0
    fences = _FENCE.finditer(text)
    for opening, closing in zip(fences, fences, strict=False):
        pieces += [text[position : opening.start()], " " * (closing.end() - opening.start())]
        position = closing.end()
    return _CODE_SPAN.sub(lambda span: " " * len(span[0]), "".join([*pieces, text[position:]]))
