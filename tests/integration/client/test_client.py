import asyncio
import socket
import uuid

import pytest

import workcell
from tests.support.cable import Cable
from tests.support.folders import write
from tests.support.services import TOKEN
from tests.support.stack import DONE, another_agent, bash, call
from workcell import errors
from workcell._client.processes import sandbox_environment
from workcell.agent import v1 as pb


@pytest.fixture
def model(stack):
    return stack.model


@pytest.fixture
def service(stack):
    return stack.agent


@pytest.fixture(autouse=True)
def no_own_settings(monkeypatch):
    monkeypatch.setenv("WORKCELL_ENV_FILE", "/dev/null")
    monkeypatch.setenv("WORKCELL_TOKEN", TOKEN)


@pytest.fixture
async def client(service):
    async with workcell.Client(service.address) as connected:
        yield connected


@pytest.fixture
def script(stack):
    return lambda *turns: stack.script(turns)


async def test_cuts_cause_no_gap_no_repeat_and_no_second_call(service, script, model):
    counted = []
    goal = script(*(call("count", number=number) for number in range(3)), DONE)
    async with Cable(service.address) as cable, workcell.Client(cable.address) as client:

        async def count(number: int):
            counted.append(number)
            cable.cut()

        cable.cut_before = goal.encode()  # so the task starts, but the client does not learn its id
        sequences = []
        async for event in client.stream(goal, tools=[count]):
            sequences += [event.sequence] if event.sequence else []
            cable.cut()

    assert cable.cut_before is None and event.finished.result.output == "Done."
    assert sequences == list(range(1, event.sequence + 1))
    assert counted == [0, 1, 2] and len(model.requests_for(goal)) == 4


async def test_a_tool_is_answered_across_a_restart_and_not_again_in_a_replay(stack, tmp_path):
    charges, restarts = [], []

    async def charge(cents: int):
        charges.append(cents)
        await other.agent.kill()
        restarts.append(asyncio.create_task(other.agent.start()))
        return "charged"

    goal = stack.script([call("charge", cents=5), DONE])
    options = {"tools": [charge], "request_id": goal, "workspace": write(tmp_path / "w", {"a": ""})}
    async with (
        another_agent(stack, tmp_path) as other,
        workcell.Client(other.agent.address) as client,
    ):
        first = await client.run(goal, **options)
        await restarts[0]
        assert await client.run(goal, **options) == first
    assert charges == [5] and first.trace[0].output == "charged"


async def test_watchers_take_over_a_waiting_call_and_answer_it_once(client, script):
    asked = []

    def look_up(key: str):
        asked.append(key)
        raise LookupError(key)

    async for event in client.stream(script(call("look_up", key="x"), DONE), tools=[look_up]):
        if event.HasField("input_needed"):
            break

    async def watch():
        return [each async for each in client.watch(event.task_id, event.sequence, tools=[look_up])]

    for events in await asyncio.gather(watch(), watch()):
        assert events[0].sequence == event.sequence + 1
        assert "LookupError: x" in events[-1].finished.result.trace[0].error
    assert asked == ["x"]
    assert [each async for each in client.watch(event.task_id, events[-1].sequence)] == []


async def test_large_events_and_required_results_arrive_whole(client, script, model):
    text = "".join(f"{number:08}\n" for number in range(130_000))

    def produce():
        return text

    @workcell.tool(requires=[produce])
    def compare(produce: str):
        return produce == text

    goal = script(call("compare"), call("produce"), call("compare"), {"text": text})
    large = {"primary": model.add_model("scripted/large", window=10_000_000)}
    events = [event async for event in client.stream(goal, tools=[produce, compare], model=large)]
    result = events[-1].finished.result
    early, _, last = result.trace
    assert "produce" in early.error and last.output == "true"
    assert len(result.output) >= len(text.strip())
    assert (await client.get(events[0].task_id)).result == result


async def test_approval_steering_and_listing(client, script, tmp_path, model):
    (tmp_path / "a").write_text("uploaded")
    goal = script(bash("cat a"), DONE)
    options = {"workspace": tmp_path, "permission_mode": "PERMISSION_MODE_ASK"}
    async for event in client.stream(goal, labels={"goal": goal}, **options):
        if event.HasField("input_needed"):
            waiting = client.tasks(pb.TASK_STATUS_WAITING, {"goal": goal})
            assert [task.id async for task in waiting] == [event.task_id]
            await client.send_message(event.task_id, "Be brief")
            await client.answer(event.task_id, event.input_needed.call_id, approve=True)
    assert "uploaded" in event.finished.result.trace[0].output
    assert "Be brief" in str(model.requests_for(goal)[-1])


async def test_a_reading_mode_takes_only_functions_marked_read_only(client, script):
    @workcell.tool(read_only=True)
    def look():
        return "seen"

    def touch():
        return "changed"

    goal, mode = script(call("look"), DONE), pb.PERMISSION_MODE_READ_ONLY
    assert (await client.run(goal, tools=[look], permission_mode=mode)).trace[0].output == "seen"
    with pytest.raises(errors.InvalidArgumentError, match="touch may write"):
        await client.run(goal, tools=[look, touch], permission_mode=mode)


async def test_notes_memory_and_artifacts(client, script):
    name = uuid.uuid4().hex
    turns = [
        call("governance_note", proposal_id=name, note="Seen"),
        call("remember", text="Use uv"),
    ]
    await client.run(script(*turns, DONE), tools=["governance_note"], memory=name)
    assert await client.notes(name) == ["Seen"]
    [entry] = [each for each in await client.memory_entries(name) if each.text == "Use uv"]
    await client.delete_memory_entry(name, entry.id)
    assert entry not in await client.memory_entries(name)

    artifact_id = await client.upload_artifact(b"x" * 2_000_000)
    assert await client.read_artifact(artifact_id) == b"x" * 2_000_000
    await client.delete_artifact(artifact_id)
    with pytest.raises(errors.NotFoundError):
        await client.read_artifact(artifact_id)


async def test_a_sandbox_command_runs_once_across_a_cut(stack):
    async with (
        Cable(stack.sandbox.address) as cable,
        workcell.SandboxClient(cable.address) as client,
        client.sandbox() as sandbox,
    ):
        cable.cut_before = b"\n1000"
        done = await sandbox.run("echo ran >> log; seq 200000")
        assert cable.cut_before is None and await sandbox.read_file("log") == b"ran\n"
    assert done.stdout.split() == [b"%d" % number for number in range(1, 200001)]


async def test_errors_are_typed(client, service):
    with pytest.raises(errors.NotFoundError):
        await client.get("missing")
    with pytest.raises(errors.InvalidArgumentError, match="cheks"):
        await client.run("Go", cheks=["pytest"])
    with pytest.raises(errors.InvalidArgumentError, match="list"):
        await client.run("Go", checks="pytest")
    async with workcell.Client(service.address, token="wrong") as stranger:
        with pytest.raises(errors.UnauthenticatedError):
            await stranger.upload_artifact(b"x")


async def test_an_outage_is_waited_for_only_so_long(service, script):
    def unanswered(): ...

    goal = script(call("unanswered"))
    async with Cable(service.address) as cable:
        client = workcell.Client(cable.address, reconnect_seconds=0.3)
        events = client.stream(goal, tools=[unanswered])
        await anext(events)
    with pytest.raises(errors.UnavailableError, match=cable.address):
        [event async for event in events]
    await client.close()


async def test_a_service_that_never_answers_is_named():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        async with workcell.Client(address, reconnect_seconds=0) as client:
            with pytest.raises(errors.UnavailableError, match="workcell serve"):
                await client.run("Go")


async def test_agent_blocks_and_can_run_again(service, script, model):
    agent = workcell.Agent(server=service.address)
    for answer in ("One", "Two"):
        goal = script({"text": answer})
        assert (await asyncio.to_thread(agent.run, goal, "Background")).output == answer
    assert "Background" in str(model.requests_for(goal))


def test_the_sandbox_process_gets_no_secret_but_its_token():
    needed = {"PATH": "/bin", "DOCKER_HOST": "unix:///d", "WORKCELL_TOKEN": "t"}
    secrets = ["OPENROUTER_API_KEY", "WORKCELL_MODEL_API_KEY_FILE", "WORKCELL_FALLBACK_API_KEY"]
    secrets += ["WORKCELL_SECRET_KEY", "WORKCELL_DATABASE_URL", "WORKCELL_ENV_FILE", "GITHUB_TOKEN"]
    given = sandbox_environment(needed | dict.fromkeys(secrets, "secret"))
    assert given == needed | {"WORKCELL_ENV_FILE": "/dev/null"}
