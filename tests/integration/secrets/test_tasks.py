"""A task shows no form of a secret, and stores no mask in place of one."""

import json

import pytest

from agent_service.settings.mcp_servers import ServerConfig
from agent_service.workspace.patch_secrets import LostSecrets, adds_mask, shows_secret
from tests.integration.tasks.test_secrets import database_bytes
from tests.support.stack import DONE, MODEL_KEY, apply_patch, bash, call, workspace
from tests.support.workspace import host_git
from tests.unit.workcell._server.test_masking import BODY, PEM
from workcell._server.masking import MASK, Masker
from workcell.agent import v1 as pb

TOKEN = "Zk3j9QpL2mXv7Rt5Yw8Nb1Hc"
CONFIG = f"TOKEN = '{TOKEN}'\nDEBUG = 0\n"
MASKED = CONFIG.replace(TOKEN, MASK)


async def test_no_line_of_a_key_and_no_trimmed_token_is_shown(stack):
    files = {"key.pem": f"{PEM}after\n", "token": TOKEN}
    turns = [
        call("read_file", path="key.pem"),
        call("grep", pattern="."),
        call("edit_file", path="key.pem", old_string="after", new_string="later"),
        bash(r"sed 's/$/\r/' key.pem | tee crlf.pem; tail -n 5 key.pem; base64 key.pem token"),
        bash("grep --color=always -n '[a-f]' key.pem token; cut -c 1-40 key.pem"),
        bash("head -c 3145710 /dev/zero | tr '\\0' .; cat token; seq 300000"),
        call("read_file", path="crlf.pem"),
        call("write_file", path="crlf.pem", content="replaced\n"),
    ]
    task = await stack.run([*turns, DONE], workspace=workspace(files), secrets=[PEM, f"{TOKEN}\n"])

    assert f"\n{len(BODY) + 3}\tafter" in task.assert_succeeded().result.trace[0].output
    assert f"-{MASK}" in task.of("tool_result")[-1].diff
    events = b"".join(event.SerializeToString() for event in task.events)
    everything = events + json.dumps(task.requests).encode() + database_bytes(stack)
    assert [line for line in [TOKEN, *BODY] if line[:16].encode() in everything] == []


async def test_no_form_of_a_key_in_a_callers_answer_or_check_is_stored(stack):
    answers = [{"error": BODY[1]}, {"error": repr(PEM)}, {"output": PEM.replace("\n", "\r\n")}]
    request = pb.RunTaskRequest(
        goal=stack.script([*(call("ask", n=n) for n in range(len(answers))), DONE]),
        secrets=[PEM],
        client_tools=[pb.ClientTool(name="ask")],
        checks=[f"true {BODY[2]}"],
    )
    task = stack.submit(request)
    for answer in answers:
        await task.answer(await task.until("input_needed"), **answer)
    (await task.finish()).assert_succeeded()

    assert task.of("input_answered")[0].message == MASK
    everything = b"".join(event.SerializeToString() for event in task.events)
    everything += database_bytes(stack)
    assert [line for line in BODY if line[:16].encode() in everything] == []


async def test_an_upload_is_stored_encrypted(stack):
    artifact_id = await stack.upload(data := b"a secret that no request has named yet")

    assert await stack.artifact(artifact_id) == data and data not in database_bytes(stack)


async def test_a_workspace_with_a_crlf_copy_of_a_key_is_stored_encrypted(stack):
    await stack.run([DONE], workspace=workspace({"k": PEM.replace("\n", "\r\n")}), secrets=[PEM])

    assert BODY[0].encode() not in database_bytes(stack)


def test_the_secrets_of_an_mcp_server_are_found_in_its_arguments_and_urls():
    server = ServerConfig(
        command="server",
        args=[
            *(
                "--auth",
                "--api-key",
                "first-value",
                "--token=second-value",
                "--key",
                "/etc/key.pem",
            ),
            *("-e", "DB_PASSWORD=third-value", "--header", "Authorization: Bearer fourth-value"),
            *("--name", "plain-value", "postgres://app:fifth-value@db/app"),
        ],
        env={"DATABASE_URL": "mysql://app:sixth-value@db"},
    )

    ordinals = ("first", "second", "third", "fourth", "fifth", "sixth")
    assert server.secrets() == [f"{ordinal}-value" for ordinal in ordinals]


@pytest.mark.parametrize("is_the_tasks", [True, False], ids=["the task's", "the service's"])
async def test_a_file_tool_writes_no_mask_over_a_value(stack, is_the_tasks):
    real = CONFIG if is_the_tasks else CONFIG.replace(TOKEN, MODEL_KEY)
    turns = [
        call("write_file", path="config.py", content=MASKED.replace("0", "1")),
        call("edit_file", path="config.py", old_string=MASKED, new_string=MASKED + "X = 1\n"),
        call("edit_file", path="config.py", old_string="DEBUG = 0", new_string=MASKED),
        call("write_file", path="config.py", content=real),
        call("edit_file", path="config.py", old_string="DEBUG = 0", new_string="DEBUG = 1"),
        bash("sed s/DEBUG.=.1/DEBUG\\ =\\ 0/ config.py | cmp - original"),
    ]
    files = workspace({"config.py": real, "original": real})
    task = await stack.run([*turns, DONE], workspace=files, secrets=[TOKEN] * is_the_tasks)

    *refusals, edited, compared = task.assert_succeeded().result.trace
    assert all(MASK in each.error and "secret" in each.error for each in refusals)
    assert not edited.error and compared.output == "[no output]"


async def test_a_patch_with_a_mask_over_a_value_is_sent_back_and_never_succeeds(stack):
    overwrite = bash("cp 'my config' /tmp/copy; sed -i 's/Zk3[^'\\'']*/[''secret]/' 'my config'")
    fields = {"workspace": workspace({"my config": CONFIG}), "secrets": [TOKEN]}

    failed = await stack.run([overwrite, DONE, DONE, DONE], checks=["true"], **fields)
    mended = await stack.run([overwrite, DONE, bash("cp /tmp/copy 'my config'"), DONE], **fields)

    assert failed.result.error.reason == "SECRET_OVERWRITTEN"
    assert "real value, in my config." in mended.assert_succeeded().told


async def test_a_mask_over_a_value_is_found_in_a_large_patch(stack):
    overwrite = bash("{ echo '[''secret]'; yes $(seq 200) | head -c 17M; } >config.py")
    fields = {"workspace": workspace({"config.py": CONFIG}), "secrets": [TOKEN]}

    task = await stack.run([overwrite, DONE, DONE, DONE], **fields)

    assert task.result.error.reason == "SECRET_OVERWRITTEN"


async def test_a_command_does_not_run_with_a_mask_in_place_of_a_value(stack):
    turns = [
        bash(f"cat >copy.py <<E\n{MASKED}E"),
        bash(f"echo {MASK} >log", background=True),
        call("execute", argv=["touch", MASK]),
        bash(f"echo {TOKEN} >.env"),
        call("execute", argv=["touch", TOKEN]),
        call("ask", token=TOKEN),
        bash("echo '[''secret]'"),
    ]
    task = await stack.run([*turns, DONE], secrets=[TOKEN], client_tools=[{"name": "ask"}])

    *refusals, spelled = task.assert_succeeded().result.trace
    assert [MASK in each.error for each in refusals] == [True] * 6
    assert spelled.output.strip() == MASK and not task.result.patch.diff
    assert not (await stack.run([bash(f"echo {MASK}"), DONE])).result.trace[0].error


async def test_the_word_itself_can_be_written(stack, tmp_path):
    files = {"old.toml": f"{MASK}\na = 1\n"}
    rewrite = call("write_file", path="old.toml", content=f"{MASK}\na = 2\n")
    new = call("write_file", path="new.toml", content=MASK)

    for secrets, more in (([TOKEN], {}), ([], {"new.toml": MASK.encode()})):
        task = await stack.run([rewrite, new, DONE], workspace=workspace(files), secrets=secrets)
        after = await apply_patch(task.result.patch.diff, files, tmp_path / str(len(secrets)))
        assert after == {"old.toml": b"[secret]\na = 2\n", **more}


@pytest.mark.parametrize(
    ("before", "after", "overwrites"),
    [
        ({"a": CONFIG}, {"a": MASKED}, True),
        ({"wide": CONFIG}, {"wide": MASKED}, True),
        ({"a": CONFIG}, {"moved": MASKED}, True),
        ({"a": CONFIG * 2}, {"a": CONFIG + MASKED}, True),
        ({"a": PEM}, {"a": f"{MASK}\n"}, True),
        ({"a": CONFIG}, {"a": "TOKEN = environ['TOKEN']\n"}, False),
        ({"a": CONFIG}, {"a": f"{MASK}\nKEY = '{TOKEN}'\n"}, False),
        ({"a": f"{MASK} {TOKEN}\n"}, {"a": f"{MASK}\n"}, False),
    ],
)
def test_a_patch_that_overwrites_a_secret_is_known(tmp_path, before, after, overwrites):
    host_git(tmp_path, "init", "--quiet")
    trees = []
    for files in (before, after):
        (tmp_path / "a").unlink(missing_ok=True)
        for name, text in files.items():
            (tmp_path / name).write_text(text, "utf-16" if name == "wide" else "utf-8")
        host_git(tmp_path, "add", "--all")
        trees.append(host_git(tmp_path, "write-tree").strip())
    diff = host_git(tmp_path, "diff", "--binary", "--no-renames", *trees)
    masker = Masker([TOKEN, PEM])

    lost = LostSecrets(masker)
    lost.read(diff)
    assert lost.paths() * adds_mask(diff) == list(before) * overwrites
    assert shows_secret(diff, masker) and not shows_secret(diff, Masker(["another-value"]))
