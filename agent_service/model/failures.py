"""What a provider's error means, and so what may be done about it."""

import contextlib
import json
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any

from agent_service.model.protocol import ContextOverflowError, ModelError


class Reason(StrEnum):
    UNAVAILABLE = "MODEL_UNAVAILABLE"
    STALLED = "MODEL_STALLED"
    RATE_LIMITED = "MODEL_RATE_LIMITED"
    BAD_REPLY = "MODEL_BAD_REPLY"
    BAD_REQUEST = "MODEL_BAD_REQUEST"
    STALE_REASONING = "MODEL_STALE_REASONING"
    NOT_FOUND = "MODEL_NOT_FOUND"
    UNAUTHENTICATED = "MODEL_UNAUTHENTICATED"
    NO_CREDIT = "MODEL_NO_CREDIT"
    REFUSED = "MODEL_REFUSED"
    OVERFLOW = "CONTEXT_OVERFLOW"
    BOTH_FAILED = "BOTH_MODELS_FAILED"


OUTAGES = (Reason.UNAVAILABLE, Reason.STALLED, Reason.RATE_LIMITED)
TRANSIENT = (*OUTAGES, Reason.BAD_REPLY)

_BY_TYPE = {
    "context_length_exceeded": Reason.OVERFLOW,
    "string_too_long": Reason.OVERFLOW,
    "exceed_context_size_error": Reason.OVERFLOW,
    "content_policy_violation": Reason.REFUSED,
    "content_filter": Reason.REFUSED,
    "refusal": Reason.REFUSED,
    "insufficient_quota": Reason.NO_CREDIT,
    "rate_limit_exceeded": Reason.RATE_LIMITED,
}
_BY_STATUS = {
    401: Reason.UNAUTHENTICATED,
    402: Reason.NO_CREDIT,
    403: Reason.REFUSED,
    404: Reason.NOT_FOUND,
    408: Reason.UNAVAILABLE,
    413: Reason.OVERFLOW,
    429: Reason.RATE_LIMITED,
}
_OVERFLOW = re.compile(
    r"maximum context length|exceeds the available context size|context size has been exceeded"
    r"|prompt is too long|input is too long|exceeds? (the )?context (window|limit)"
    r"|exceeds the maximum number of tokens|request too large",
    re.IGNORECASE,
)
_WINDOW = re.compile(r"(?:context length is |context size \(|tokens > )([1-9]\d{2,8})")
_STALE_REASONING = re.compile(
    r"signature|different conversation|thinking.{0,40}block"
    r"|(messages|property|field).{0,80}\breasoning(_content)?\b",
    re.IGNORECASE,
)
# Providers also use 400 and 403 for these, which say nothing against the prompt.
_NO_CREDIT = re.compile(
    r"(key|budget|spend\w{0,8}|usage|credit) limit|budget.{0,20}exceeded|credit balance"
    r"|insufficient (credit|balance|funds)|available credits",
    re.IGNORECASE,
)
_NO_ACCESS = re.compile(r"region|country|(not have|n't have|no) access to", re.IGNORECASE)
_BAD_KEY = re.compile(r"(invalid|incorrect) api.key|api.key (is )?(not valid|invalid)", re.I)
_BAD_IMAGE = re.compile(
    r"image[ _](input|url|data|content|dimension)|multi-?modal (model|input|data)|mmproj"
    r"|(support|process|decode|load|invalid)\w{0,8} (the |an )?(image|vision)",
    re.IGNORECASE,
)
_MAX_SCANNED_CHARACTERS = 20_000


class CallError(ModelError):
    """One call to one model failed."""

    blames_image = False

    def __init__(
        self, reason: Reason, message: str, status: int = 0, retry_after: float | None = None
    ) -> None:
        super().__init__(reason.value, message)
        self.status = status
        self.retry_after = retry_after


def overflow(message: str, window: int | None) -> ContextOverflowError:
    error = ContextOverflowError(Reason.OVERFLOW.value, message)
    error.window = window
    return error


def from_response(status: int, body: bytes, headers: Mapping[str, str]) -> ModelError:
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError):
        parsed = body.decode(errors="replace")
    inner = parsed.get("error") if isinstance(parsed, dict) else None
    return classify(inner or parsed, status, retry_after_seconds(headers))


def classify(error: Any, status: int = 0, retry_after: float | None = None) -> ModelError:
    """`status` is 0 for an error inside a 200 reply, whose own code then counts."""
    error = error if isinstance(error, dict) else {"message": error}
    metadata = error["metadata"] if isinstance(error.get("metadata"), dict) else {}
    if not status and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
        status = int(error["code"])
    # OpenRouter's own message is often just "Provider returned error".
    said = (error.get("message") or error.get("detail"), metadata.get("raw"))
    text = ": ".join(str(part) for part in said if part)[:_MAX_SCANNED_CHARACTERS]
    types = (metadata.get("error_type"), error.get("type"), error.get("code"))
    typed = next((_BY_TYPE[str(each)] for each in types if str(each) in _BY_TYPE), None)
    reason = typed or _reason(status, text)
    if reason is Reason.NO_CREDIT and retry_after is not None:
        reason = Reason.RATE_LIMITED  # too much is in flight for the credit that is left
    message = f"HTTP {status}: {text}" if status else text or "the provider reported an error"
    if reason is Reason.OVERFLOW:
        return overflow(message, int(found[1]) if (found := _WINDOW.search(text)) else None)
    failure = CallError(reason, message, status or 500, retry_after)
    # OpenRouter says it with a 404, and llama.cpp and Ollama with a 500.
    failure.blames_image = reason is not Reason.REFUSED and bool(_BAD_IMAGE.search(text))
    return failure


def _reason(status: int, text: str) -> Reason:
    if _OVERFLOW.search(text):
        return Reason.OVERFLOW
    if "not a valid model" in text or (status == 403 and _NO_ACCESS.search(text)):
        return Reason.NOT_FOUND
    if status in (400, 403) and _NO_CREDIT.search(text):
        return Reason.NO_CREDIT
    if status in (400, 403) and _BAD_KEY.search(text):
        return Reason.UNAUTHENTICATED
    if status in (400, 422) and _STALE_REASONING.search(text):
        return Reason.STALE_REASONING
    return _BY_STATUS.get(status, Reason.BAD_REQUEST if 0 < status < 500 else Reason.UNAVAILABLE)


def retry_after_seconds(headers: Mapping[str, str]) -> float | None:
    retry_after = headers.get("retry-after", "")
    if re.fullmatch(r"\d{1,9}(\.\d+)?", retry_after):
        return float(retry_after)
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None
