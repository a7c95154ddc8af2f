"""Finds a user in an image's /etc/passwd and /etc/group, as `docker run --user` does."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from .layout import HOME

FILES = ("/etc/passwd", "/etc/group")
MAX_FILE_BYTES = 1 << 20
_MAX_ID = (1 << 31) - 1
_MAX_GROUPS = 1024


class Account(NamedTuple):
    name: str  # Empty for a number that /etc/passwd doesn't list.
    uid: int
    gid: int
    home: str
    groups: tuple[int, ...] = ()


# It stands in for an image's user who is root, or has no name.
SANDBOX_USER = Account("sandbox", 1000, 1000, HOME)


def read_file(path: str) -> str:
    """A command may have put a pipe there, which must not block the guest."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
        size = min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES)
        return (file.read(size) or b"").replace(b"\0", b"").decode(errors="replace")
    return ""


def with_account(passwd: str, group: str, user: Account, *, is_new: bool) -> tuple[str, str]:
    """git, ssh and many libraries fail for a user that has no name, and Java ignores HOME."""
    name, users, groups = user.name or "root", passwd.splitlines(), group.splitlines()
    if is_new:
        users = [f"{name}:x:{user.uid}:{user.gid}::{user.home}:/bin/sh", *_without(user.uid, users)]
        groups = [f"{name}:x:{user.gid}:", *_without(user.gid, groups)]
    entries = (line.split(":") for line in users)
    users = [":".join([*e[:5], user.home, *e[6:]] if e[0] == name else e) for e in entries]
    return "\n".join([*users, ""]), "\n".join([*groups, ""])


def find_account(user: str, passwd: str, group: str) -> Account | None:
    """`user` is a name or a number, which a colon and a group's name or number may follow."""
    name, _, group_name = user.partition(":")
    users = [each for each in _entries(passwd, 6) if _is_id(each[3])]
    groups = _entries(group, 4)
    if entry := _named(name, users):
        member_of = [int(each[2]) for each in groups if entry[0] in each[3].split(",")]
        ids = int(entry[2]), int(entry[3])
        account = Account(entry[0], *ids, entry[5], tuple(member_of[:_MAX_GROUPS]))
    elif _is_id(name):
        account = Account("", int(name), 0, "/")
    else:
        return None
    if not group_name:
        return account
    gid = entry[2] if (entry := _named(group_name, groups)) else group_name
    return account._replace(gid=int(gid), groups=()) if _is_id(gid) else None


def _without(number: int, lines: list[str]) -> list[str]:
    return [line for line in lines if line.split(":")[2:3] != [str(number)]]


def _entries(text: str, least_fields: int) -> list[list[str]]:
    lines = (line.strip().split(":") for line in text.split("\n"))
    return [fields for fields in lines if len(fields) >= least_fields and _is_id(fields[2])]


def _named(name: str, entries: list[list[str]]) -> list[str] | None:
    if _is_id(name):
        return next((each for each in entries if int(each[2]) == int(name)), None)
    return next((each for each in entries if each[0] == name), None)


def _is_id(text: str) -> bool:
    is_number = text.isascii() and text.isdigit() and len(text) <= len(str(_MAX_ID))
    return is_number and int(text) <= _MAX_ID
