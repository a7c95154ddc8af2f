"""Test names: made safe to store and show, and recognised when part of one varies."""

import hashlib
import posixpath
import re

WORKSPACE = "/workspace/"
MAX_NAME_CHARS = 300
_DIGEST_CHARS = 12

# The first alternative that matches wins, so the more particular ones come first.
_VARYING = re.compile(
    r"""
      \[.*                                                  # parameters, as pytest writes them
    | /tmp/[^\s/:'")]*(?:/pytest-\d+)?                      # a temporary file or folder
    | \btmp[a-z0-9_]{8}\b
    | \b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),?\ (?:\d+\ )?[A-Z][a-z]{2}\b  # the words of a date
    | 0x[0-9a-fA-F]+ | @[0-9a-f]{4,8}\b                     # an address, and Java's identity hash
    | [0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}  # a UUID
    | (?<![a-zA-Z0-9])(?=[a-f]*\d)[0-9a-f]{7,}(?![a-zA-Z0-9])
    | \d{4}-\d\d-\d\d(?:[T_\ ][\d:.]+)?
    | -?(?<!\w)\d+(?:\.\d+)?(?:e-?\d+)?                     # a number, but not that of `test_2`
    | \d{5,}
    """,
    re.VERBOSE,
)
_GO_SUBTEST = re.compile(r"(?:Test|Fuzz)\w*/(?=\S*$)")
_DIGEST = re.compile(rf"…[0-9a-f]{{{_DIGEST_CHARS}}}$")


def clean(name: str) -> str:
    """Escapes what a terminal or a database would act on. A long name ends in a digest."""
    if len(name) > MAX_NAME_CHARS:
        digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:_DIGEST_CHARS]
        name = f"{name[: MAX_NAME_CHARS - _DIGEST_CHARS - 1]}…{digest}"
    if name.isprintable():
        return name
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)


def shape(name: str) -> str:
    """What is left of a name without the parts that may differ from one run to the next."""
    if parent := _GO_SUBTEST.match(name):  # Go's form of parameters
        return parent[0]
    if _DIGEST.search(name):  # Where it was cut depends on the length of those parts.
        return _VARYING.sub("*", name)[: MAX_NAME_CHARS // 10]
    return _VARYING.sub("*", name)


def suite_shape(name: str) -> str:
    """A suite's name varies only if the check copies its tests to a temporary folder."""
    return shape(name) if name.startswith("/") else name


def in_workspace(path: str) -> str:
    """The path from the workspace, or "" if it is elsewhere."""
    path = posixpath.normpath(posixpath.join(WORKSPACE, path))
    return path.removeprefix(WORKSPACE) if path.startswith(WORKSPACE) else ""


def full_name(suite: str, test: str) -> str:
    return "::".join(filter(None, [suite, test])) or "(loading the tests)"
