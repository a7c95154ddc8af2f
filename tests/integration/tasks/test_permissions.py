"""READ_ONLY mode, and the operator's and the request's rules."""

import json

from tests.support.stack import DONE, another_agent, bash, call, refusal, together, workspace
from workcell.agent import v1 as pb

ALLOW, ASK, DENY = pb.PERMISSION_ACTION_ALLOW, pb.PERMISSION_ACTION_ASK, pb.PERMISSION_ACTION_DENY
READ_ONLY = pb.PERMISSION_MODE_READ_ONLY


def execute(line):
    return call("execute", argv=line.split())


async def decisions(stack, calls, **fields):
    task = stack.start([together(*calls), DONE], **fields)
    async for reply in task.stream:
        task.events.append(reply.event)
        if reply.event.HasField("input_needed"):
            await task.answer(reply.event.input_needed, deny="No.")
    return [announced.decision for announced in task.of("tool_call")], task


async def test_read_only_mode_reads_within_the_workspace_and_writes_nothing(stack):
    allowed = ["ls -la src", "cat src/a", "grep -rn /usr/ src", "find . -name a -type f"]
    refused = [
        *("find . -exec touch x ;", "find . -delete", "find . -fprint x", "find . -fls x"),
        *("find . -okdir true ;", "find -L . -name passwd", "touch x", "sh -c true", "./cat"),
        *("cat /etc/passwd", "cat ../etc/passwd", "cat link", "ls folder/", "find / -name x"),
        *("grep -R root .", "grep -f /etc/passwd src/a", "grep -e root /etc/passwd", "ls -L"),
    ]
    task = await stack.run(
        [together(*map(execute, allowed + refused), bash("touch x")), DONE],
        workspace=workspace({"src/a": "see /usr/bin\n"}),
        setup=["ln -s /etc/passwd link; ln -s /etc folder"],
        permission_mode=READ_ONLY,
    )

    trace = task.assert_succeeded().result.trace
    assert [entry.output for entry in trace[1:4]] == [
        "see /usr/bin",
        "src/a:1:see /usr/bin",
        "./src/a",
    ]
    assert [entry for entry in trace[4:] if not entry.error] == []
    assert task.of("started")[0].tools == [
        *("execute", "read_file", "list_dir", "glob", "grep", "todo_write", "task", "give_up")
    ]
    assert task.result.patch.size_bytes == 0


async def test_read_only_mode_refuses_to_offer_a_tool_that_writes(stack):
    error = await refusal(stack.run([DONE], tools=["bash"], permission_mode=READ_ONLY))

    assert "bash may write" in error.message


async def test_plainly_destructive_commands_are_refused(stack):
    destructive = ["rm -rf /", "cd /tmp && sudo rm -fr /*", "rm -r -f ~", "git push -f origin"]
    destructive += ["/bin/rm -rf ${HOME}", "timeout 60 git push --force", "git -C x push -f"]
    ordinary = ["rm -rf /tmp/build", "echo 'rm -rf /'", "cat <<EOF\nrm -rf /\nEOF", "rm -rf out/"]
    ordinary += ["true # then; halt", "cat >big.py <<'E-F'\n" + "shutdown = 1\n" * 2000 + "E-F"]

    decided, task = await decisions(stack, map(bash, destructive + ordinary))

    assert decided == [DENY] * 7 + [ALLOW] * 6
    assert "plainly destructive" in task.of("tool_call")[0].decided_by in task.result.trace[0].error


async def test_rules_match_by_tool_path_and_command(stack):
    rules = [
        pb.PermissionRule(action=DENY, path="secrets/"),
        pb.PermissionRule(action=ALLOW, command="echo *"),
        pb.PermissionRule(action=DENY, command="curl*"),
        pb.PermissionRule(action=ALLOW, tool="write_*", path="*.md"),
    ]
    cases = [
        (call("read_file", path="/workspace/src/../secrets/key"), DENY),
        (call("list_dir", path="secrets"), DENY),
        (call("grep", pattern="hidden"), ALLOW),
        (bash("echo one && echo two 2>&1"), ALLOW),
        (bash("echo one; touch x"), ASK),
        (bash("echo $(touch x)"), ASK),
        (bash('echo "$(touch x)"'), ASK),
        (bash("echo one >x"), ASK),
        (bash("echo <<END\n$(touch x)\nEND"), ASK),
        (bash("echo a | FOO=1 /usr/bin/curl x"), DENY),
        (bash("# It's simple.\necho '#' a#b"), ALLOW),
        (bash("echo a # it's first\ntouch x # it's next"), ASK),
        (bash("# Let's fetch it.\ncurl x\n# That's all."), DENY),
        (bash("until curl x; do sleep 1; done"), DENY),
        (execute("curl x"), DENY),
        (call("write_file", path="notes.md", content=""), ALLOW),
        (call("write_file", path="code.py", content=""), ASK),
    ]

    decided, task = await decisions(
        stack,
        [each for each, _ in cases],
        workspace=workspace({"secrets/key": "hidden\n"}),
        permission_rules=rules,
        permission_mode=pb.PERMISSION_MODE_ASK,
    )

    assert decided == [expected for _, expected in cases]
    assert task.result.trace[2].output == "[no match]"
    assert task.result.patch.changed_files == ["notes.md"]


async def test_a_request_can_only_narrow_the_operators_rules(stack, tmp_path):
    path = tmp_path / "rules.json"
    operators = [{"action": "deny", "command": "git *"}, {"action": "ask", "tool": "write_file"}]
    path.write_text(json.dumps(operators, indent=1), encoding="utf-8-sig", newline="\r\n")
    requests = [pb.PermissionRule(action=DENY, command="ls"), pb.PermissionRule(action=ALLOW)]
    calls = [
        bash("git log"),
        call("write_file", path="a", content=""),
        bash("rm -rf /"),
        bash("ls"),
    ]

    async with another_agent(stack, tmp_path, WORKCELL_PERMISSION_RULES_PATH=path) as other:
        decided, task = await decisions(other, calls, permission_rules=requests)

    assert decided == [DENY, ASK, DENY, DENY]
    assert task.of("tool_call")[0].decided_by == "the operator's rule 1 (git *)"


async def test_a_rule_that_denies_holds_in_any_letter_case(stack):
    rule = pb.PermissionRule(action=pb.PERMISSION_ACTION_DENY, tool="Bash")
    task = await stack.run([bash("true"), DONE], permission_rules=[rule])

    assert "not permitted" in task.result.trace[0].error
