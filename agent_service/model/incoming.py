"""Builds one reply from a stream's chunks, in all the shapes that real servers send."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from agent_service.model.failures import CallError, Reason, classify
from agent_service.model.markup import InlineReasoning
from agent_service.model.outgoing import INLINE_REASONING, REASONING_FIELDS, Json, portable_id
from agent_service.model.protocol import AssistantMessage, ModelRequest, Reply, ToolCall, Usage
from agent_service.model.tokens import estimate_request, estimate_text
from agent_service.model.tool_schemas import coerced
from agent_service.schemas import load_json

MAX_NAME_CHARACTERS = 200
CUT_OFF = (
    "This call was cut off by the limit on a reply's length, and did not run. Send less at once: "
    "for example, write a long file in several parts."
)
_SURROGATE = re.compile("[\ud800-\udfff]")
_JOINED_FIELD = {"reasoning.text": "text", "reasoning.summary": "summary"}
# In a turn's `private`: its reasoning had no opening tag, so the next turn's may have none.
_LONE_TAG = "lone_closing_tag"
_SIGNED_FORMATS = ("anthropic-claude-v1", "google-gemini-v1")


@dataclass
class _PartialCall:
    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    other_fields: Json = field(default_factory=dict)

    @property
    def arguments(self) -> str:
        return _whole_characters("".join(self.pieces)).strip()

    def is_followed_by(self, call_id: str, name: str) -> bool:
        """Whether a fragment with this id and name opens another call."""
        if call_id and self.id and call_id != self.id:
            return True
        if not name or not self.name:
            return False
        may_be_whole = "}" in "".join(self.pieces[-2:])
        return name != self.name or (may_be_whole and not _parse(self.arguments)[1])


class ReplyBuilder:
    def __init__(self, request: ModelRequest) -> None:
        self.usage: Usage | None = None
        self.finish_reason = ""
        self.outputs = 0
        """How many chunks took the reply further."""
        self._request = request
        self._truncated = False
        had_lone_tag = any(_LONE_TAG in turn.private for turn in request.own_turns())
        self._text = InlineReasoning(expect_lone_tag=had_lone_tag)
        self._half_character = ""
        self._refusal = ""
        self._reasoning: dict[str, list[str]] = {name: [] for name in REASONING_FIELDS}
        self._details: list[Json] = []
        self._calls: list[_PartialCall] = []
        self._by_index: dict[Any, _PartialCall] = {}

    def add(self, chunk: Json) -> str:
        """Takes a chunk, or a reply that was not streamed. Returns its new text."""
        if usage := chunk.get("usage"):
            self.usage = _usage(usage)
        choice = (chunk.get("choices") or [{}])[0] or {}
        error = chunk.get("error") or choice.get("error")
        if error or choice.get("finish_reason") == "error":
            raise classify(error)
        finishes = bool(choice.get("finish_reason")) and not self.finish_reason
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        # A router may report "tool_calls" for a reply that ran into the cap.
        if choice.get("native_finish_reason") in ("length", "max_tokens", "max_output_tokens"):
            self._truncated = True
        self._truncated |= self.finish_reason == "length"
        delta = choice.get("delta") or choice.get("message") or {}
        self.outputs += finishes or any(value for key, value in delta.items() if key != "role")
        self._refusal += delta.get("refusal") or ""
        for name, pieces in self._reasoning.items():
            if piece := delta.get(name):
                pieces.append(str(piece))
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for fragment in delta.get("tool_calls") or ():
            self._add_fragment(fragment)
        return self._add_text(delta.get("content") or "")

    def finish(self) -> tuple[str, Reply]:
        """The text that `add` has held back, and the reply."""
        if self._refusal or self.finish_reason == "content_filter":
            raise CallError(Reason.REFUSED, f"it refused: {self._refusal or 'content filter'}")
        has_reasoning = bool(self._details) or any(self._reasoning.values())
        inline, text, rest = self._text.finish(may_have_lone_tag=not has_reasoning)
        truncated = self._truncated
        calls, call_fields = self._finished_calls()
        if not calls and not text.strip():
            remedy = ": its tokens ran out first, so raise max_tokens" if truncated else ""
            raise CallError(Reason.BAD_REPLY, f"the reply was empty{remedy}")
        private = {
            "reasoning_details": [
                detail
                for detail in self._details
                if detail.get("signature")
                or detail.get("type") != "reasoning.text"
                or detail.get("format") not in _SIGNED_FORMATS
            ],
            "reasoning_content": "".join(self._reasoning["reasoning_content"]),
            # Beside details, it is only a copy of their text.
            "reasoning": "" if self._details else "".join(self._reasoning["reasoning"]),
            INLINE_REASONING: inline,
            _LONE_TAG: self._text.found_lone_tag,
            "call_fields": call_fields,
        }
        private = {key: value for key, value in private.items() if value}
        private = json.loads(_whole_characters(json.dumps(private, ensure_ascii=False)))
        message = AssistantMessage(self._request.model, text, calls, private)
        is_estimated = not (self.usage and self.usage.prompt_tokens)
        return rest, Reply(message, self.spent(), truncated and not calls, is_estimated)

    def spent(self) -> Usage:
        """A call that failed before its reply began is taken to have cost nothing."""
        began = self._text.received or self._calls or self._details or self._refusal
        return self.estimate() if began or any(self._reasoning.values()) else self.usage or Usage()

    def estimate(self) -> Usage:
        """Budgets and compaction need a count, so there is an estimate if the server gave none."""
        usage = self.usage or Usage()
        if usage.prompt_tokens:
            return usage
        details = [str(each.get("text") or each.get("summary") or "") for each in self._details]
        # One text may come in several of these fields.
        reasoning = max(map("".join, [details, *self._reasoning.values()]), key=len)
        written = usage.completion_tokens or estimate_text(
            "".join([self._text.received, reasoning, *(call.arguments for call in self._calls)])
        )
        return Usage(estimate_request(self._request), written, 0, usage.cost_usd or None)

    def _add_text(self, content: str | list[Json]) -> str:
        if isinstance(content, list):
            content = "".join(part["text"] for part in content if part.get("type") == "text")
        text, self._half_character = self._half_character + content, ""
        if text and "\ud800" <= text[-1] <= "\udbff":  # an emoji's other half is in the next chunk
            text, self._half_character = text[:-1], text[-1]
        return self._text.feed(_whole_characters(text)) if text else ""

    def _add_detail(self, detail: Json) -> None:
        last = self._details[-1] if self._details else {}
        joined = _JOINED_FIELD.get(detail.get("type", ""))
        if (
            joined
            and all(last.get(key) == detail.get(key) for key in ("type", "index"))
            and not (last.get("signature") and detail.get(joined))
        ):
            text = (last.get(joined) or "") + (detail.get(joined) or "")
            last |= {key: value for key, value in detail.items() if value} | {joined: text}
        else:
            self._details.append(dict(detail))

    def _add_fragment(self, fragment: Json) -> None:
        function = fragment.get("function") or {}
        call_id, name = (
            _whole_characters(str(value or "")).strip()[:MAX_NAME_CHARACTERS]
            for value in (fragment.get("id"), function.get("name"))
        )
        call = self._by_index.get(fragment.get("index"))
        if not name and call_id:
            call = next((each for each in reversed(self._calls) if each.id == call_id), call)
        if call is None or call.is_followed_by(call_id, name):
            call = _PartialCall()
            self._calls.append(call)
        self._by_index[fragment.get("index")] = self._by_index[None] = call
        call.id, call.name = call.id or call_id, call.name or name
        if arguments := function.get("arguments"):
            call.pieces.append(arguments if isinstance(arguments, str) else json.dumps(arguments))
        for key in fragment.keys() - {"index", "id", "type", "function"}:
            if fragment[key] is not None:
                call.other_fields[key] = fragment[key]

    def _finished_calls(self) -> tuple[tuple[ToolCall, ...], Json]:
        written, cap = (self.usage or Usage()).completion_tokens, self._request.max_tokens
        taken = {
            call.id
            for message in self._request.messages
            if isinstance(message, AssistantMessage)
            for call in message.calls
        }
        schemas = {tool.name: tool.parameters for tool in self._request.tools}
        calls, call_fields = [], {}
        seen: set[tuple[str, str, str]] = set()
        for call in self._calls:
            text = call.arguments
            if call.id and (call.id, call.name, text) in seen:
                continue  # sent twice, or its header was repeated after its last fragment
            seen |= {(call.id, call.name, text), (call.id, call.name, "")}
            arguments, problem = _parse(text or "{}")
            arguments = coerced(arguments, schemas.get(call.name, {}))
            # Valid JSON is no proof of a whole call: some servers close a cut one.
            broken_at_cap = cap and written >= cap and (problem or not text)
            if call is self._calls[-1] and (self._truncated or broken_at_cap):
                arguments, problem = {}, CUT_OFF
            call_id = call.id
            if not call_id or call_id in taken:
                call_id = portable_id(f"{len(taken)}:{call.name}:{text}", taken)
            taken.add(call_id)
            calls.append(ToolCall(call_id, call.name, arguments, problem))
            if call.other_fields:
                call_fields[call_id] = call.other_fields
        return tuple(calls), call_fields


def _whole_characters(text: str) -> str:
    """Joins the halves of UTF-16 pairs, and replaces lone ones, which nothing could store."""
    if not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _parse(text: str) -> tuple[Json, str]:
    """A call's arguments, or what is wrong with them."""
    try:
        arguments = load_json(text)
        if isinstance(arguments, str) and arguments.lstrip().startswith("{"):  # encoded twice
            arguments = load_json(arguments)
        if not isinstance(arguments, dict):
            raise ValueError("they must be an object")
    except ValueError as error:
        return {}, f"The arguments were not valid JSON, so the call did not run: {error}."
    return arguments, ""


def _usage(reported: Json) -> Usage:
    def amount(value: Any) -> float | None:
        return value if isinstance(value, int | float) and 0 <= value < 1e12 else None

    cost = amount(reported.get("cost"))
    if cost is not None and reported.get("is_byok"):  # then `cost` is only OpenRouter's fee
        cost += amount((reported.get("cost_details") or {}).get("upstream_inference_cost")) or 0
    return Usage(
        int(amount(reported.get("prompt_tokens")) or 0),
        int(amount(reported.get("completion_tokens")) or 0),
        int(amount((reported.get("prompt_tokens_details") or {}).get("cached_tokens")) or 0),
        cost,
    )
