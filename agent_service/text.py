"""Makes any text short enough to show, and valid for protobuf."""

MAX_OUTPUT_CHARS = 30_000
QUOTED_CHARS = 1500


def head_and_tail(text: str, limit: int, hint: str = "") -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    note = f"{len(text) - 2 * half:,} characters left out" + (f"; {hint}" if hint else "")
    return f"{text[:half]}\n[... {note} ...]\n{text[-half:]}"


def valid_text(text: str) -> str:
    """JSON can carry half a surrogate pair, and protobuf can't."""
    return text.encode(errors="replace").decode()
