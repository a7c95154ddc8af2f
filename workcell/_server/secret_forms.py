"""The forms in which programs ordinarily show a secret: in part, escaped, or encoded."""

import base64
import html
import json
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote

# Anything shorter is too likely to be in other text by chance.
MIN_TRIMMED_CHARS, MIN_PART_CHARS, MIN_LINE_CHARS = 4, 6, 8
LONG_VALUE_CHARS = 16
FRAGMENT_CHARS = 12

_SCHEME = re.compile(r"(?i)(?:[\w-]+: *)?(bearer|basic|token|bot|api-?key) +(\S+)")
_PAIR = re.compile(r"[\w.@+-]+:(?!//)(\S+)")
_URL_PASSWORD = re.compile(r"://([^\s/:@]*:([^\s/@]+))@")
_SECRET_FIELD = re.compile(
    r"(?i)(?:key|token|secret|password|passwd|pass|pwd|auth|credentials?|cookie|signature)"
    r"""(?:["']?[ \t]*[:=][ \t]*|(?<=password) +)(?:"([^"\n]+)"|'([^'\n]+)'|([^\s"';,&]+))"""
)
_PLACEHOLDERS = {"password", "secret", "required", "optional", "default", "example", "changeme"}
# Armour, a section's heading, a tag, a key that opens a block, or punctuation.
_STRUCTURE = re.compile(
    r"""-----[A-Z0-9 ]+-----|\[+[\w .-]+\]+|</?[\w.-]+>|(- )?["']?[\w.-]+["']?: ?[{\[|>]?|\W*"""
)
_SETTING = re.compile(r"""(?:export |- )?["']?[\w.-]+["']?(?:: +| *= *(?=[^=]))["']?(.*?)["']?,?""")
_ALPHANUMERIC = re.compile(r"[A-Za-z0-9]{4,}")
_WORDS = re.compile(r"(?:[a-z]{1,15}(?![a-z])|[A-Z]{1,15}$)?(?:[A-Z][a-z]{2,15})*+\d{0,5}")
_COUNTING = (string.digits + string.ascii_lowercase) * 2 + "01234567890123456789"
_JWT_HEADER = re.compile(r"\beyJ[\w-]{1,200}\.(?=eyJ)")
_SHELL_SPECIAL = re.compile(r"""[ !"$&'()*,;<>?\[\\\]^`{|}]""")
_URL_SAFE = str.maketrans("+/", "-_")


def parts(secret: str) -> set[str]:
    """The value, and what is in it that is secret by itself, such as a token or a password."""
    trimmed = secret.strip().removeprefix("\ufeff")
    if len(trimmed) < MIN_TRIMMED_CHARS:
        return {secret} - {""}
    found = {trimmed}
    for part in _credentials(trimmed):
        # The password of `postgres://postgres:postgres@db` is no secret, and is a common word.
        is_word = part.isalpha() and (part.lower() in _PLACEHOLDERS or trimmed.count(part) > 1)
        if len(part) >= MIN_PART_CHARS and not is_word:
            found.add(part)
    return found


def lines(value: str) -> list[str]:
    """Those of a value with several lines that are not in other files too."""
    every = value.splitlines()
    if len(every) < 2:
        return []
    return [line for line in map(str.strip, every) if not _is_commonplace(line)]


def _is_commonplace(line: str) -> bool:
    if len(line) < MIN_LINE_CHARS:
        return not (len(line) >= MIN_PART_CHARS and _random_runs(line))
    if _STRUCTURE.fullmatch(line):
        return True
    setting = _SETTING.fullmatch(line)
    if not setting or len(setting[1]) >= LONG_VALUE_CHARS:
        return False
    return not _SECRET_FIELD.search(line) and not _random_runs(line)


def _credentials(value: str) -> Iterator[str]:
    if scheme := _SCHEME.fullmatch(value):
        yield (value := scheme[2])
        if scheme[1].lower() == "basic":
            with suppress(ValueError):
                yield (value := base64.b64decode(value).decode())
    if pair := _PAIR.fullmatch(value):
        yield pair[1]
    for both, password in _URL_PASSWORD.findall(value):
        yield from (both, password, unquote(password))
    yield from map("".join, _SECRET_FIELD.findall(value))


def plain(value: str) -> set[str]:
    """With either kind of line end, and as JSON writes it."""
    forms = {value, *(end.join(value.splitlines()) for end in ("\n", "\r\n"))}
    return {*forms, json.dumps(value)[1:-1]} if value.strip() == value else {value}


def escaped(value: str) -> set[str]:
    """As JSON, Python, a shell, YAML, SQL, XML and a URL write it, without the outer quotes."""
    in_json = json.dumps(value)[1:-1]
    in_url = quote(value, safe="", errors="replace")
    return {
        in_json,
        in_json.replace("/", "\\/"),
        re.sub("[<>&]", lambda found: f"\\u{ord(found[0]):04x}", in_json),
        json.dumps(in_json)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        repr(value)[1:-1],
        repr(value.encode(errors="replace"))[2:-1],
        *(value.replace("'", each) for each in ("'\\''", "'\"'\"'", "''", "\\'")),
        re.sub(r'["$\\`]', r"\\\g<0>", value),
        _SHELL_SPECIAL.sub(r"\\\g<0>", value),
        html.escape(value),
        html.escape(value, quote=False),
        in_url,
        re.sub("%..", lambda found: found[0].lower(), in_url),
        quote(value, errors="replace"),
        quote(value, safe="!'()*", errors="replace"),
        quote_plus(value, errors="replace"),
    }


def in_base64(value: str) -> set[str]:
    """Alone, after `echo`, and at each alignment within something longer, such as `user:value`."""
    data = value.encode(errors="replace")
    if len(data) < MIN_PART_CHARS:
        return set()
    forms = set()
    for shift in range(3):
        # The first characters depend on the bytes before the value, and the last on those after.
        first, last = (shift * 4 + 2) // 3, (shift + len(data)) * 4 // 3
        alone, echoed = (base64.b64encode(bytes(shift) + data + end) for end in (b"", b"\n"))
        forms |= {form[first:].decode() for form in (alone[:last], alone, echoed)}
    for end in (b"", b"\n"):
        forms.add(base64.encodebytes(data + end).decode().strip())
    return forms | {form.translate(_URL_SAFE) for form in forms if "\n" not in form}


def fragments(value: str, step: int) -> Iterator[str]:
    """Stretches so random that they are in no other text, wherever a value is cut or wrapped."""
    for word in _JWT_HEADER.sub(" ", "".join(lines(value)) or value).split():
        is_random = bytearray(len(word))
        for start, end in _random_runs(word):
            is_random[start:end] = b"\1" * (end - start)
        for start in range(0, len(word) - FRAGMENT_CHARS + 1, step):
            if is_random.count(1, start, start + FRAGMENT_CHARS) * 2 >= FRAGMENT_CHARS:
                yield (fragment := word[start : start + FRAGMENT_CHARS])
                # Nine bytes make twelve characters, at whichever alignment `base64` meets them.
                data = fragment.encode(errors="replace")
                for shift in range(1 if step == 1 else 3):
                    yield base64.b64encode(data[shift : shift + 9]).decode()


def is_counting(text: str) -> bool:
    return text.lower() in _COUNTING


def _random_runs(text: str) -> list[tuple[int, int]]:
    return [
        run.span()
        for run in _ALPHANUMERIC.finditer(text)
        if not _WORDS.fullmatch(run[0]) and not is_counting(run[0])
    ]
