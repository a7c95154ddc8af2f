"""Which commands the permission rules see in a script."""

import resource
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_service.journal.metadata import InitialState
from agent_service.journal.state import State
from agent_service.shell_syntax import written_commands
from agent_service.tools.builtin.reading import read_file
from agent_service.tools.builtin.shell import bash
from agent_service.tools.permissions.policy import ALLOW, ASK, DENY, Policy
from workcell.agent import v1 as pb

RULES = [
    pb.PermissionRule(action=DENY, command="git push*"),
    pb.PermissionRule(action=ALLOW, command="echo *"),
]


def decide(script, rules=(), mode=pb.PERMISSION_MODE_UNSPECIFIED):
    state = State(InitialState())
    policy = Policy(pb.RunTaskRequest(permission_rules=rules, permission_mode=mode), [], state)
    return policy.decide(state.main, bash, {"command": script}).action


@pytest.mark.parametrize(
    "script",
    [
        "git -C x push -f",
        "git -c user.name=a --no-pager push origin --force",
        "git --git-dir x/.git --work-tree=x push -f",
        "/usr/bin/git 'push' \"-f\"",
        "git \\\n  push -f",
        "sudo A=1 timeout 5 git push -f",
        "if true; then git push -f; fi",
        "case a in a) git push -f;; esac",
        "f() { git push -f; }; f",
        'echo "$(git push -f)"',
        "echo `git push -f`",
        "cat <(git push -f)",
        "cat <<EOF\n$(git push -f)\nEOF",
        "cat <<EOF && git push -f\ntext\nEOF",
        ">log git push -f",
        "git push -f; (",
    ],
)
def test_a_command_is_seen_wherever_it_stands(script):
    assert decide(script) == decide(script, RULES) == DENY


@pytest.mark.parametrize(
    "script",
    [
        "echo 'git push -f'",
        'git commit -m "do not; git push -f"',
        "git -C push status",
        "true # ; git push -f",
        "cat <<'EOF'\n$(git push -f)\nEOF",
    ],
)
def test_text_is_no_command(script):
    assert decide(script) == decide(script, RULES) == ALLOW


@pytest.mark.parametrize(
    "script",
    ["echo a >file", "echo $(touch a)", "echo a | tee b", "PATH=.; echo a", "{ echo a; } >b"],
)
def test_an_allowed_command_carries_nothing_else(script):
    assert decide(script, RULES, pb.PERMISSION_MODE_ASK) == ASK


words = st.text("ab '\"\\;&|#()<>\n", min_size=1, max_size=6).filter(
    lambda word: "'" not in word or '"' not in word
)


@given(
    st.lists(st.lists(words, max_size=3), min_size=1, max_size=3),
    st.sampled_from(["; ", " && ", " | ", "\n"]),
)
def test_quoted_words_come_back_as_they_were(arguments, operator):
    commands = [["run", *each] for each in arguments]

    assert written_commands(operator.join(map(shlex.join, commands))) == commands


@given(st.text("a $`'\"\\;&|#(){}<>\n=", max_size=40))
def test_nothing_that_follows_hides_a_command(rest):
    assert decide(f"git push -f\n{rest}") == DENY


@pytest.mark.parametrize("piece", ["a|", "<+`"])
def test_a_script_that_would_exhaust_the_parser_takes_none_of_the_services_memory(piece):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    assert decide(f"git push -f\n{piece * 10_000}") == DENY

    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 1.5 * before
    assert decide(f"echo '{piece * 10_000}; git push -f'") == ALLOW


@pytest.mark.parametrize("workdir", ["", "/usr/src/app"])
@pytest.mark.parametrize(
    ("rules", "action"),
    [
        ([(DENY, "/usr/lib/")], DENY),
        ([(ASK, "/pkg/keys.py")], ASK),
        ([(DENY, "/other/keys.py")], ALLOW),
        ([(ALLOW, "*.py"), (DENY, "*")], DENY),
    ],
)
def test_only_a_rule_that_restricts_reaches_a_library(rules, action, workdir):
    listed = [pb.PermissionRule(action=each, path=path) for each, path in rules]
    request = pb.RunTaskRequest(permission_rules=listed, sandbox={"workdir": workdir})
    state, arguments = State(InitialState()), {"path": "/usr/lib/python3/pkg/keys.py"}
    assert Policy(request, [], state).decide(state.main, read_file, arguments).action == action
