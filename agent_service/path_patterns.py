"""Callers' patterns for paths in the workspace, in .gitignore's syntax."""

import re
from collections.abc import Iterable

from pathspec import GitIgnoreSpec

from workcell.errors import InvalidArgumentError

# A pattern becomes a regular expression, and each wildcard multiplies the time that it can take.
MAX_WILDCARDS = 4


class PathPatterns:
    def __init__(self, patterns: Iterable[str]) -> None:
        lines = [re.sub(r"^(/workspace|\.)(/|$)", "/", pattern) for pattern in patterns]
        try:
            if any(len(re.findall(r"\*+", line)) > MAX_WILDCARDS for line in lines):
                raise ValueError(f"use at most {MAX_WILDCARDS} wildcards in one")
            self._spec = GitIgnoreSpec.from_lines("*" if line == "/" else line for line in lines)
        except (ValueError, re.error) as error:
            raise InvalidArgumentError(
                "BAD_PATTERN", f"A path pattern is not valid: {error}."
            ) from None

    def match(self, path: str) -> bool:
        return self._spec.match_file(path)
