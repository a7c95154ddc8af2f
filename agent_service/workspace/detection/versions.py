"""Version ranges, as npm, Poetry and PEP 440 write them."""

import operator
import re

Version = tuple[int, ...]

MAX_RANGE_CHARS = 200
# Stands for the newest release of a line, as in 22.999.999.
NEWEST = 999

_NUMBERS = r"\d{1,4}(?:\.\d{1,4}){0,2}"
_COMPARATOR = re.compile(rf"(~=|[<>=!]=|[<>^~]|)\s*v?({_NUMBERS})[\w.*+-]*", re.ASCII)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def parse(text: str) -> Version:
    """The first version in the text, with as many parts as it has."""
    found = re.search(_NUMBERS, text, re.ASCII)
    return tuple(map(int, found[0].split("."))) if found else ()


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def newest_of(line: Version) -> Version:
    return (*line, NEWEST, NEWEST)[:3]


def satisfies(version: Version, wanted: str, *, pad: bool = False) -> bool:
    """Text that is no range allows any version.

    To npm, `>3.9` is above every 3.9.x. With `pad` it is above 3.9.0, as it is to Python.
    """
    alternatives = wanted[:MAX_RANGE_CHARS].split("||")
    return any(
        all(
            _compares((*version, 0, 0, 0)[:3], sign, parse(bound), pad)
            for sign, bound in _COMPARATOR.findall(re.sub(r"(\S+) +- +", r">=\1 <=", each))
        )
        for each in alternatives
    )


def _compares(version: Version, sign: str, bound: Version, pad: bool) -> bool:
    if order := _ORDERS.get(sign):
        bound = (*bound, 0, 0)[:3] if pad else bound
        return bool(order(version[: len(bound)], bound))
    if sign == "!=":
        return version[: len(bound)] != bound
    first_above_zero = next((i for i, part in enumerate(bound, 1) if part), len(bound))
    fixed = bound[: {"^": first_above_zero, "~": 2, "~=": len(bound) - 1}.get(sign, len(bound))]
    return version >= bound and version[: len(fixed)] == fixed
