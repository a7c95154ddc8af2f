"""Keeps secret values out of text that is shown, stored or sent on."""

import json
import re
from collections.abc import Iterable
from typing import Any

MASK = "[secret]"

_WORD = re.compile(r"[A-Za-z]{1,15}|.{1,7}")
_WELL_KNOWN_KEYS = re.compile(
    r"\b(?:sk-[\w-]{20,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|xox[abprs]-[\w-]{10,}"
    r"|(?:AKIA|ASIA)[0-9A-Z]{16}|AIza[\w-]{35}|hf_\w{30,}|npm_\w{30,}|vck_\w{20,}"
    r"|wct_[\w-]{43})"
    r"|(?<=Bearer )[\w.~+/=-]{16,}|(?<=://)[^\s/:@]+:[^\s/@]+(?=@)"
)


def mask_well_known_keys(text: str) -> str:
    return _WELL_KNOWN_KEYS.sub(MASK, text)


class Masker:
    def __init__(self, secrets: Iterable[str] = ()) -> None:
        # Longest first, so that a secret that holds another is masked whole.
        self.secrets = sorted({secret for secret in secrets if secret}, key=len, reverse=True)

    def including(self, secrets: Iterable[str]) -> "Masker":
        """Also as JSON writes them, where quotes, backslashes and line ends are escaped."""
        forms = list(self.secrets)
        for secret in secrets:
            forms += [secret, *(json.dumps(secret, ensure_ascii=on)[1:-1] for on in (True, False))]
        return Masker(forms)

    def without_words(self) -> "Masker":
        """Masking a key such as `none` or `ollama` would damage the code that a model writes."""
        return Masker(secret for secret in self.secrets if not _WORD.fullmatch(secret))

    def text(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, MASK)
        return text

    def json(self, value: Any) -> Any:
        match value:
            case str():
                return self.text(value)
            case dict():
                return {self.json(key): self.json(item) for key, item in value.items()}
            case list():
                return [self.json(item) for item in value]
        return value


class StreamMasker:
    """Masks text that comes in pieces, by holding back an end that could start a secret."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._held = ""

    def feed(self, piece: str) -> str:
        text = self._held + piece
        cut = min((_unfinished(text, secret) for secret in self._masker.secrets), default=len(text))
        # A whole secret that spans the cut must not be parted by it.
        while spanning := [
            start
            for secret in self._masker.secrets
            if 0 <= (start := text.find(secret, max(0, cut - len(secret) + 1))) < cut
        ]:
            cut = min(spanning)
        self._held = text[cut:]
        return self._masker.text(text[:cut])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._masker.text(held)


def _unfinished(text: str, secret: str) -> int:
    """Where the longest end of `text` starts that is a proper prefix of `secret`."""
    start = text.find(secret[0], max(0, len(text) - len(secret) + 1))
    while start >= 0 and not secret.startswith(text[start:]):
        start = text.find(secret[0], start + 1)
    return len(text) if start < 0 else start
