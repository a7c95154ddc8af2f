"""Finds what history would give away that the files themselves do not."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from workcell._common.history.git import Git

MAX_ENV_BYTES = 1024 * 1024
MAX_ENV_VALUES = 100
# Each may read the whole folder. A secret that needs one more is taken to have gone.
MAX_SEARCHES = 32

_ENV_FILE = r"\.env(\.(?!(example|sample|template)$)[^/]*)?"
_SECRET_FILE = re.compile(
    rf"(^|/)({_ENV_FILE}|\.envrc|\.netrc|\.pypirc|\.pgpass|\.git-credentials"
    r"|(secret|credential)s?(\.(txt|json|ya?ml|toml|ini))?|[^/]*\.(env|p12|pfx|jks|tfstate))$"
)
_SECRET_VALUE = re.compile(
    rb"""(?i)(?:key|token|secret|pass)\w{0,40}["']?[ \t]*[=:][ \t]*["']?([^\s"']{8,})"""
)
# Each starts with fixed text, which makes a search many times quicker than one of alternatives.
_WELL_KNOWN_KEYS = [
    *(
        re.compile(rb"%s(?<![\w/+-]%s)%s" % (start, start, rest))
        for start, rest in {
            b"sk-": rb"(?=[\w-]{0,40}\d)[\w-]{20,}",
            b"sk_live_": rb"\w{20,}",
            b"gh": rb"[pousr]_\w{30,}",
            b"github_pat_": rb"\w{30,}",
            b"glpat-": rb"[\w-]{20,}",
            b"xox": rb"[abprs]-[\w-]{10,}",
            b"AKIA": rb"[0-9A-Z]{16}",
            b"AIza": rb"[\w-]{35}",
            b"hf_": rb"[A-Za-z0-9]{30,}",
            b"npm_": rb"[A-Za-z0-9]{30,}",
            b"pypi-": rb"Ag[\w-]{50,}",
            b"wct_": rb"[\w-]{43}",
        }.items()
    ),
    re.compile(rb"PRIVATE KEY-----(?:\s|\\[rn]){1,20}([A-Za-z0-9+/]{32,})"),
    re.compile(rb"://[\w.-]{1,64}:((?=[\w.~%-]{0,64}\d)[\w.~%-]{12,200})@"),
]


class GitObject(NamedTuple):
    id: str
    path: str = ""
    """Empty for a commit or a tag, whose message is searched."""


class Leaks:
    def __init__(self, source: Git, sent: Collection[str], tracked: Collection[str]) -> None:
        """`sent` are the files that go to the sandbox as they are on disk."""
        self._source = source
        self._folder = source.folder
        self._sent = sent
        self._tracked = tracked
        self._searched: dict[bytes, bool] = {}

    def among(self, git: Git, objects: Collection[GitObject]) -> set[GitObject]:
        """Those that are files that are left out today, or that hold a key that has gone."""
        gone = {path for _, path in objects if path and path not in self._sent}
        left_out = set(filter(_SECRET_FILE.search, gone))
        left_out |= self._ignored(path for path in gone if path not in self._tracked)
        contents = git.contents({each.id for each in objects if each.path not in left_out})
        return {
            each
            for each in objects
            if each.path in left_out or self._has_lost_secret(each.path, contents[each.id])
        }

    def _ignored(self, paths: Iterable[str]) -> set[str]:
        # Git refuses a path behind a link. With no ./, a leading colon would be pathspec magic.
        is_real = cache(lambda parent: parent.resolve() == parent)
        asked = [f"./{path}" for path in paths if is_real((self._folder / path).parent)]
        command = ("check-ignore", "--no-index", "-z", "--stdin")
        found = self._source.fields(*command, given=asked, may_find_none=True) if asked else []
        return {path.removeprefix("./") for path in found}

    def _has_lost_secret(self, path: str, content: bytes) -> bool:
        patterns = _WELL_KNOWN_KEYS + [_SECRET_VALUE] * bool(_SECRET_FILE.search(path))
        secrets = {secret for pattern in patterns for secret in pattern.findall(content)}
        secrets.update(value for value in self._env_values if value in content)
        if secrets and path in self._sent:  # where nearly all of them still are
            now = _read(self._folder / path)
            secrets = {secret for secret in secrets if secret not in now}
        return not all(map(self._is_sent, secrets))

    def _is_sent(self, secret: bytes) -> bool:
        if secret not in self._searched and len(self._searched) < MAX_SEARCHES:
            self._searched[secret] = any(secret in _read(self._folder / n) for n in self._sent)
        return self._searched.get(secret, False)

    @cached_property
    def _env_values(self) -> list[bytes]:
        """A key that is now in a `.env` has often been moved there from the code."""
        found = (path for up in ("", "*/", "*/*/") for path in self._folder.glob(f"{up}.env*"))
        kept_back = (p for p in found if str(p.relative_to(self._folder)) not in self._sent)
        text = b"\n".join(_read(path, MAX_ENV_BYTES) for path in sorted(kept_back))
        return list(dict.fromkeys(_SECRET_VALUE.findall(text)))[:MAX_ENV_VALUES]


def _read(path: Path, most_bytes: int = -1) -> bytes:
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(most_bytes)
    return b""
