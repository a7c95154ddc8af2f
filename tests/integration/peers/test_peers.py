"""Tasks that give work to an agent on a2a-sdk's server."""

import asyncio
import gzip
import json
import re
import uuid

import pytest
from google.protobuf.json_format import MessageToJson

from tests.integration.cluster.support import as_tenant
from tests.integration.frontends.support import examples, open_frontend
from tests.integration.peers.sdk_agent import CARD, KEY, SdkAgent
from tests.integration.tools.support import Site, results
from tests.support.services import TOKEN, eventually
from tests.support.stack import DONE, another_agent, bash, call, refusal, together
from workcell.agent import v1 as pb

pytestmark = pytest.mark.slow
ASK = "librarian__ask"
HEADERS = {"headers": {"Authorization": "Bearer ${PEER_KEY}"}}


def with_peers(stack, folder, peers, **variables):
    (path := folder / "peers.json").write_text(json.dumps({"peers": peers}))
    return another_agent(stack, folder, WORKCELL_A2A_PEERS_PATH=path, PEER_KEY=KEY, **variables)


@pytest.fixture(scope="module")
async def peer():
    async with SdkAgent() as running:
        yield running


@pytest.fixture(scope="module")
async def site(peer):
    """Another origin, which holds cards."""
    async with Site() as running:
        card = MessageToJson(peer.card(f"{peer.url}/rpc"))
        running.serve(f"/hosted{CARD}", card, "application/json")
        running.serve(f"/moved{CARD}", "", status=307, Location=f"{peer.url}{CARD}")
        running.serve(f"/page{CARD}", "<html>")
        running.serve(f"/zipped{CARD}", gzip.compress(b"{}"), **{"Content-Encoding": "gzip"})
        running.serve(f"/grpc{CARD}", MessageToJson(peer.card(running.url, "GRPC")))
        yield running


@pytest.fixture(scope="module")
async def agent(stack, peer, site, tmp_path_factory):
    entry = {"url": peer.url, **HEADERS}
    peers = {
        "librarian": entry | {"tenants": ["acme", "globex"]},
        "reader": entry | {"readOnly": True, "description": "Only looks things up."},
        "rest": entry | {"url": f"{peer.url}/rest-card.json"},
        "old": entry | {"url": f"{peer.url}/old"},
        "pinned": entry | {"url": f"{site.url}/hosted", "endpoint": f"{peer.url}/rpc"},
        "keyless": {"url": peer.url},
    }
    for name in ("hosted", "moved", "page", "zipped", "grpc"):
        peers[name] = entry | {"url": f"{site.url}/{name}"}
    async with with_peers(stack, tmp_path_factory.mktemp("peers"), peers) as running:
        yield running
        assert KEY not in running.agent.log()
        assert '"level": "error"' not in running.agent.log()


def unique(verb):
    return f"{verb} {uuid.uuid4().hex}"


def reference_in(text):
    return re.search(r'reply_to="(.*)"', text)[1]


def replying(message, tool=ASK):
    """A turn that goes on with the conversation of the last result."""
    return lambda request: call(
        tool, message=message, reply_to=reference_in(request["messages"][-1]["content"])
    )


async def at_work(agent, peer, **fields):
    """A task whose call the peer has received, and holds."""
    task = agent.start([call(ASK, message=(text := unique("wait"))), DONE], tools=[ASK], **fields)
    await task.until("tool_call")
    await eventually(lambda: text in peer.received)
    return task, text


@pytest.mark.parametrize("name", ["librarian", "rest", "old", "pinned"])
async def test_a_task_answers_a_peers_question_and_follows_up(agent, name):
    tool = f"{name}__ask"
    turns = [call(tool, message="question"), replying("1999", tool), replying("more", tool), DONE]
    task = await agent.run(turns, tools=[tool])

    asked, answered, followed = (each.output for each in task.assert_succeeded().of("tool_result"))
    assert asked.startswith("Which year?") and "has not finished" in asked
    assert answered.startswith("[artifact report]\nHeard: question + 1999\n")
    assert "Heard: question + 1999 + more\n" in followed


async def test_the_model_is_told_what_each_named_peer_is_for(agent):
    turns = [call("rest__ask", message="not offered"), DONE]
    task = await agent.run(turns, tools=[ASK, "reader__*"])

    offered = {each["function"]["name"]: each["function"] for each in task.requests[0]["tools"]}
    assert list(offered) == [ASK, "reader__ask"] and "no tool" in task.result.trace[0].error
    assert "archive. Its skills: Find: Looks a report up." in offered[ASK]["description"]
    assert offered["reader__ask"]["description"].endswith("Only looks things up.")
    assert offered[ASK]["parameters"]["required"] == ["message"]
    assert ASK in (await refusal(agent.run([DONE], tools=["librarian__tell"]))).message
    assert ASK not in json.dumps((await agent.run([DONE])).requests[0]["tools"])


async def test_every_kind_of_part_is_shown_and_no_link_is_followed(agent, peer):
    turns = [call(ASK, message="chat with me"), call(ASK, message="files"), DONE]
    task = await agent.run(turns, tools=[ASK])

    chat, files = task.assert_succeeded().of("tool_result")
    assert chat.output.startswith("You said: chat with me")
    assert files.output.startswith(
        '[artifact data]\n{"rows": 3}\n[image 1]\n[file table.csv]\na,é\n\n'
        f"[file model.bin left out: it can't be shown]\n[file all.zip: {peer.url}/download]"
    )
    assert "data:image/png;base64," in task.told and "/download" not in peer.requests


async def test_a_peers_failure_is_a_result(agent, peer):
    messages = ("fail", "reject", "login", " \n")
    failed, rejected, login, blank = await results(agent, *(call(ASK, message=m) for m in messages))

    assert failed.error == "The agent librarian failed. The archive refused my key [secret]."
    assert "refused the work" in rejected.error and "not valid" in blank.error
    assert "needs credentials" in login.error and "login" in peer.cancelled


async def test_a_long_reply_is_paged_and_a_huge_one_is_refused(agent):
    long, huge = await results(
        agent, call(ASK, message="long 100000"), call(ASK, message="long 5000000")
    )

    assert len(long.output) < 30_000 and "reply_to" in long.output
    assert b"x" * 100_000 in await agent.artifact(long.artifact_id)
    assert "larger than 4,194,304 bytes" in huge.error


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hosted", "another origin"),
        ("moved", "HTTP 307"),
        ("page", "parse JSON"),
        ("zipped", "compressed"),
        ("grpc", "neither JSON-RPC"),
    ],
)
async def test_a_card_that_cannot_be_used_sends_nothing_on(agent, peer, name, cause):
    before = len(peer.requests)
    [result] = await results(agent, call(f"{name}__ask", message="work"))

    assert cause in result.error and "Nothing was done" in result.error
    assert "127.0.0.1" not in result.error and len(peer.requests) == before


async def test_a_wrong_key_is_named_by_its_status(agent):
    [result] = await results(agent, call("keyless__ask", message="work"))

    assert "not available: it answered with HTTP 401" in result.error


async def test_a_call_waits_for_approval_and_a_denied_one_is_never_sent(agent, peer):
    denied, approved = unique("work"), unique("work")
    turns = [call(ASK, message=denied), call(ASK, message=approved), DONE]
    task = agent.start(turns, tools=[ASK], permission_mode=pb.PERMISSION_MODE_ASK)
    first = await task.until("input_needed")
    await task.answer(first, deny="No.")
    second = await task.until("input_needed")
    assert denied in first.preview and not {denied, approved} & set(peer.received)
    await task.answer(second, approve=True)
    await task.finish()

    assert denied not in peer.received and peer.received.count(approved) == 1
    assert approved in task.result.trace[1].output


async def test_modes_and_rules_hold_and_only_the_operator_says_that_a_peer_reads(agent, peer):
    reading, text = {"permission_mode": pb.PERMISSION_MODE_READ_ONLY}, unique("work")
    rule = pb.PermissionRule(action=pb.PERMISSION_ACTION_DENY, tool="*__ask")
    [ruled] = await results(agent, call(ASK, message=text), permission_rules=[rule])
    [read] = await results(agent, call("reader__ask", message="work"), **reading)

    assert "may write" in (await refusal(agent.run([DONE], tools=[ASK], **reading))).message
    assert "not permitted" in ruled.error and text not in peer.received and "Heard" in read.output


async def test_a_tasks_secret_never_reaches_a_peer(agent, peer):
    secret = uuid.uuid4().hex
    [result] = await results(agent, call(ASK, message=f"work with {secret}"), secrets=[secret])

    assert "Nothing was done" in result.error and secret not in " ".join(peer.received)


async def test_only_listed_tenants_reach_a_peer_and_each_only_its_own_conversations(agent, peer):
    acme, globex, stranger = (as_tenant(agent, name) for name in ("acme", "globex", "stranger"))
    [first] = await results(acme, call(ASK, message="private"))
    reference, text = reference_in(first.output), unique("more")
    wrong = (reference, reference.partition("/")[0], "é/%ff/")
    others = await results(globex, *(call(ASK, message=text, reply_to=each) for each in wrong))
    assert all("Nothing was done" in each.error for each in others) and text not in peer.received
    [own] = await results(acme, call(ASK, message=text, reply_to=reference))

    assert f"private + {text}" in own.output
    for caller, name in ((stranger, "librarian"), (acme, "reader")):
        error = await refusal(caller.run([DONE], tools=[f"{name}__ask"]))
        assert error.reason == "UNKNOWN_TOOL" and f"{name}__*" not in error.message


async def test_failed_polls_are_repeated_and_the_message_is_not(agent, peer):
    task, text = await at_work(agent, peer)
    peer.refusing = 3
    await eventually(lambda: not peer.refusing)
    peer.released[text].set()
    await task.finish()

    assert text in task.result.trace[0].output and peer.received.count(text) == 1


async def test_a_message_that_fails_is_not_sent_again(agent, site):
    site.serve(f"/page{CARD}", json.dumps({"url": f"{site.url}/broken", "protocolVersion": "1.0"}))
    site.serve("/broken", "", status=502)
    [result] = await results(agent, call("page__ask", message="work"))

    assert "HTTP 502" in result.error and "took effect is unknown" in result.error
    assert [request.target for request in site.requests].count(b"/broken") == 1


async def test_cancelling_a_task_cancels_the_peers(agent, peer):
    task, text = await at_work(agent, peer)
    await agent.rpc("CancelTask", task_id=task.id)
    await task.finish()

    assert task.result.status == pb.TASK_STATUS_CANCELLED and text in peer.cancelled


async def test_so_does_cancelling_before_the_peer_has_named_its_task(agent, peer):
    peer.accepting.clear()
    task, text = await at_work(agent, peer)
    await agent.rpc("CancelTask", task_id=task.id)
    await asyncio.sleep(0.5)
    peer.accepting.set()
    await task.finish()

    assert text in peer.cancelled


async def test_a_call_that_a_kill_cuts_short_is_never_repeated(agent, peer):
    [earlier] = await results(agent, call(ASK, message="before"))
    task, text = await at_work(agent, peer)
    await agent.agent.kill()
    await agent.agent.start()
    task.reconnect()
    await task.finish()
    [later] = await results(
        agent, call(ASK, message="after", reply_to=reference_in(earlier.output))
    )

    assert "outcome is unknown" in task.assert_succeeded().of("tool_result")[0].error
    assert peer.received.count(text) == 1 and "before + after" in later.output


async def test_a_slow_peer_is_cancelled_and_one_that_is_down_is_an_error(stack, peer, tmp_path):
    async with SdkAgent() as gone:
        peers = {"slow": {"url": peer.url, **HEADERS}, "down": {"url": gone.url, **HEADERS}}
    text = unique("wait")
    async with with_peers(stack, tmp_path, peers, WORKCELL_A2A_TIMEOUT_SECONDS=1) as own:
        turn = together(call("slow__ask", message=text), call("down__ask", message="work"))
        slow, down = await results(own, turn)

    assert "no answer within 1 s. Its work is cancelled" in slow.error and text in peer.cancelled
    assert "down is not available: the connection failed" in down.error


async def test_the_guides_file_makes_another_workcell_a_peer(stack, tmp_path):
    [text] = [each for each in examples("guides/tools.md", "json") if '"peers"' in each]
    (own := tmp_path / "own").mkdir()
    (other := tmp_path / "other").mkdir()
    async with open_frontend(stack, other) as remote:
        (path := own / "peers.json").write_text(
            text.replace("https://agents.example.com", remote.url)
        )
        variables = {"WORKCELL_A2A_PEERS_PATH": path, "REVIEWER_TOKEN": TOKEN}
        async with another_agent(stack, own, **variables) as agent:
            goal = stack.script([bash("echo hello >hello.txt"), {"text": "I wrote it."}])
            again = stack.script([bash("cat hello.txt"), {"text": "It is still there."}])
            turns = [call("reviewer__ask", message=goal), replying(again, "reviewer__ask"), DONE]
            first, second = (await agent.run(turns, tools=["reviewer__ask"])).of("tool_result")

    assert "I wrote it." in first.output and "+hello" in first.output
    assert "It is still there." in second.output and "+hello" in second.output
