"""Text as memory keeps it, compares it and searches for it."""

import hashlib
import re

from agent_service.text import valid_text
from workcell._server.masking import Masker, mask_well_known_keys

MAX_ENTRY_CHARS = 2000
MAX_QUERY_CHARS = 2000
MAX_QUERY_WORDS = 32

_FILLER = {"the", "an", "is", "are", "please"}
_LEAD_IN = re.compile(
    r"^(\s*(- |(note|remember|important)(:| that| to) |always "
    r"|in this (repo|repository|project|codebase),? ))+",
    re.IGNORECASE,
)
_SPELLINGS = [
    ("[`\u201c\u201d]", ""),
    (r"\*\*(\w[^*]*\w)\*\*", r"\1"),
    (r"\b([Dd]o|[Dd]oes|did|is|are|must|should)n['\u2019]t\b", r"\1 not"),
]
_CLAUSE_END = re.compile(r"(?<=[\w)\"'])[.,;!]$")
_STOP_WORDS = set(
    """
    a about an and are as at be but by can did do does for from had has have how i if in into is it
    its me my of on or our please s should so t than that the their then there these they this to
    us was we were what when where which who why will with would you your
    """.split()
)


def storable(text: str, masker: Masker) -> str:
    """Other tasks will read it, so keys that nobody declared are masked too."""
    return mask_well_known_keys(masker.text(valid_text(text).replace("\0", " ")))


def fingerprint(text: str) -> str:
    """The same for texts that differ only in spacing, filler, markup, punctuation and capitals.

    No measure of similarity will do: one digit, a "not" or the order of two words makes another
    fact, and to keep a fact twice costs far less than to lose one.
    """
    for pattern, plain in _SPELLINGS:
        text = re.sub(pattern, plain, text)
    words, opens_sentence = [], True
    for written in _LEAD_IN.sub("", text).split():
        word = _CLAUSE_END.sub("", written)
        if opens_sentence and word.isalpha() and word.istitle():
            word = word.lower()
        opens_sentence = written.endswith((".", "!", "?"))
        if word not in _FILLER:
            words.append(word)
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:32]


def search_words(query: str) -> list[str]:
    words = dict.fromkeys(re.findall(r"[^\W_]+", query[:MAX_QUERY_CHARS].lower()))
    return [word for word in words if word not in _STOP_WORDS][:MAX_QUERY_WORDS]
