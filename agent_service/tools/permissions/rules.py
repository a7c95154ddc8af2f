"""Checks the permission rules of a request, and reads the operator's."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.json_format import ParseDict, ParseError

from agent_service.path_patterns import PathPatterns, check_size
from workcell.agent import v1 as pb
from workcell.errors import ConfigurationError, InvalidArgumentError

MAX_PATTERN_CHARS = 500

_ACTIONS = (pb.PERMISSION_ACTION_ALLOW, pb.PERMISSION_ACTION_ASK, pb.PERMISSION_ACTION_DENY)
_TOOL_GLOB = re.compile(r"[A-Za-z0-9_*?!\[\]-]*")


def check_rules(rules: Sequence[pb.PermissionRule]) -> None:
    for number, rule in enumerate(rules, 1):
        problem = ""
        if rule.action not in _ACTIONS:
            problem = "its action must be allow, ask or deny"
        elif rule.path and rule.command:
            problem = "no call has both a path and a command, so write two rules"
        elif max(map(len, (rule.tool, rule.path, rule.command))) > MAX_PATTERN_CHARS:
            problem = f"a pattern may have {MAX_PATTERN_CHARS} characters"
        elif not _TOOL_GLOB.fullmatch(rule.tool):
            problem = (
                f"no tool can be named {rule.tool!r}. Give one name, or a glob such as wiki__*"
            )
        if problem:
            raise InvalidArgumentError("BAD_RULE", f"Permission rule {number}: {problem}.")
    globs = [glob for rule in rules for glob in (rule.tool, rule.path, rule.command)]
    check_size("the permission rules", globs)
    PathPatterns(rule.path for rule in rules)


def read_rules(path: Path | None) -> list[pb.PermissionRule]:
    """The operator's file: a JSON list of objects such as {"action": "deny", "tool": "bash"}."""
    if not path:
        return []
    try:
        listed = json.loads(path.read_bytes())
        if not isinstance(listed, list) or not all(isinstance(rule, dict) for rule in listed):
            raise ValueError('this is not a list of objects, such as [{"action": "deny"}]')
        rules = [
            ParseDict(
                rule | {"action": f"PERMISSION_ACTION_{rule['action']}".upper()},
                pb.PermissionRule(),
            )
            for rule in listed
        ]
        check_rules(rules)
    except (OSError, ValueError, TypeError, KeyError, ParseError, InvalidArgumentError) as error:
        raise ConfigurationError(
            f"WORKCELL_PERMISSION_RULES_PATH must name a JSON list of rules, each with an action "
            f"of allow, ask or deny. {path}: {str(error).splitlines()[0]}"
        ) from None
    return rules
