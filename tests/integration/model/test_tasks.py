"""What a caller of RunTask sees of the models."""

import asyncio
import copy
import itertools
import json
import uuid

import pytest
from google.protobuf.json_format import MessageToDict

from tests.integration.model.support import FALLBACK, SMALL
from tests.support.stack import DONE, MODEL_KEY, another_agent, bash, call, refusal, workspace
from workcell._tenant_limits import TENANT_HEADER
from workcell.agent import v1 as pb
from workcell.errors import InvalidArgumentError
from workcell.testing import ScriptedModel, is_summary_request
from workcell.testing.strict import count_prompt_tokens

UNPRICED = "scripted/unpriced"
SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}, "required": ["count"]}
BOOK = workspace({"book": "".join(f"Line {n} of a long book. {'x' * 60}\n" for n in range(999))})


@pytest.fixture(scope="module")
async def agent(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    (folder / "prompts").mkdir()
    (folder / "prompts/review.md").write_text("You review {{ language }} code.")
    variables = {"WORKCELL_MODEL_RETRY_SECONDS": 0.01, "WORKCELL_PROMPTS_DIR": folder / "prompts"}
    variables |= {"WORKCELL_MODEL_CACHE_ENTRIES": 2, "WORKCELL_MODEL_API_KEY": "none"}
    async with another_agent(stack, folder, **variables) as agent:
        yield agent


@pytest.fixture
def own_model(agent):
    """Lists a model whose failures trip no other test's breaker."""
    return lambda **traits: agent.model.add_model(f"anthropic/{uuid.uuid4().hex}", **traits)


def read(page, lines=10):
    return call("read_file", path="book", offset=page + 1, limit=lines)


def refused_since(agent):
    before = len(agent.model.refusals)
    return lambda: list(agent.model.refusals)[before:]


async def test_a_caller_sees_each_retry_and_half_a_call_never_runs(agent, own_model):
    primary = own_model()
    broken = {"kind": "reset", "after_events": 5, "model": primary, "times": "always"}
    first = {"reasoning": "private thought", **bash("echo one >>log")}
    second = {
        "text": "Again.",
        **bash("echo two >>log; cat log; : a long tail"),
        "faults": [broken],
    }
    task = await agent.run([first, second, DONE], model={"primary": primary})

    task.assert_succeeded()
    retries = [(retry.model, retry.next_model) for retry in task.of("model_retry")]
    assert retries == [(primary, primary), (primary, primary), (primary, FALLBACK)]
    assert [turn.model for turn in task.of("model_turn")] == [primary, FALLBACK, FALLBACK]
    assert [entry.output.count("two") for entry in task.result.trace] == [0, 1]
    assert "private thought" in json.dumps(task.requests[1])
    assert "private thought" not in json.dumps(task.requests[-1]) + str(task.events)


async def test_when_both_models_fail_the_trace_and_the_patch_are_kept(agent, own_model):
    models = {"primary": own_model(), "fallback": own_model()}
    faults = [
        {"status": 503, "model": name, "message": f"{role} is down {MODEL_KEY}", "times": "always"}
        for role, name in models.items()
    ]
    task = await agent.run([bash("echo hi >new"), {"faults": faults}], model=models)

    result = task.result
    assert (result.status, result.error.reason) == (pb.TASK_STATUS_FAILED, "BOTH_MODELS_FAILED")
    assert "primary is down" in result.error.message and "fallback is down" in result.error.message
    assert ([entry.tool for entry in result.trace], result.patch.changed_files) == (
        ["bash"],
        ["new"],
    )
    assert MODEL_KEY not in str(task.events) + agent.agent.log()


WRITTEN = {"text": "I'll write it.\n<tool_call>\n<function=bash>\n<parameter=command>\nls"}


async def test_a_call_that_is_written_as_text_is_corrected_and_never_a_success(agent):
    mended = await agent.run([*[WRITTEN] * 3, call("math", expression="1"), WRITTEN, DONE])
    assert mended.assert_succeeded().result.output == "Done."
    assert mended.told.count("written as text") == 4 and len(mended.result.trace) == 1

    never = await agent.run([WRITTEN] * 4)
    assert never.result.error.reason == "INVALID_TOOL_CALL"

    helped = await agent.run([call("task", goal=agent.script([WRITTEN] * 4)), DONE])
    assert "INVALID_TOOL_CALL" in helped.assert_succeeded().result.trace[0].error


async def test_structured_output_may_follow_reasoning_and_look_like_a_call(agent):
    answer = {"count": 3, "name": "bash", "arguments": {}}
    turn = {"text": f"<think>It may be four, or it may be three.</think>{json.dumps(answer)}"}
    task = await agent.run([turn], output_schema=SCHEMA)

    assert MessageToDict(task.assert_succeeded().result.structured_output) == answer
    assert "may be" not in str(task.events)


async def test_a_list_in_a_string_reaches_our_tools_and_the_callers(agent):
    plan = call("todo_write", steps=json.dumps([{"id": "1", "text": "Look", "depends_on": "[]"}]))
    choice = {"anyOf": [{"properties": {"keys": {"type": "array"}}, "required": ["keys"]}]}
    turns = [plan, call("lookup"), call("lookup", keys="[7]"), DONE]
    task = agent.start(turns, client_tools=[{"name": "lookup", "input_schema": choice}])
    needed = await task.until("input_needed")
    await task.answer(needed, output="found")

    assert MessageToDict(needed.input) == {"keys": [7]}
    trace = (await task.finish()).assert_succeeded().result.trace
    assert [bool(entry.error) for entry in trace] == [False, True, False]


async def test_a_server_that_cuts_prompts_never_answers_without_the_goal(stack, tmp_path):
    window, answered_blind = 8192, []

    def like_ollama(body):
        """It drops the oldest messages until the rest fit, and counts only those."""
        kept = dict(body)
        while count_prompt_tokens(kept) > window:
            kept["messages"] = kept["messages"][:1] + kept["messages"][2:]
        blind = len(kept["messages"]) < len(body["messages"])
        page = len(model.requests)
        turn = {"text": "What was the goal?"} if blind else DONE if page > 14 else read(page, 80)
        answered_blind.append(blind)
        return turn | {"usage": {"prompt_tokens": count_prompt_tokens(kept)}}

    prose = workspace(
        {"book": "".join(f"Line {n} of a long book, and so on.\n" for n in range(999))}
    )
    async with ScriptedModel() as model:
        model.routes["GET /models"] = lambda exchange: exchange.reply(200, {"data": [{"id": "a"}]})
        local = {"WORKCELL_MODEL_BASE_URL": model.base_url, "WORKCELL_MODEL_DIALECT": "auto"}
        async with another_agent(stack, tmp_path, **local) as other:
            other.model = model
            task = await other.run([like_ollama] * 20, workspace=prose)

    assert task.assert_succeeded().result.output == "Done."
    assert answered_blind.count(True) == 1 and task.of("compacted")
    assert "cut the prompt" in task.of("model_retry")[0].reason


async def test_300_steps_fit_a_16k_window(agent):
    refused = refused_since(agent)
    turns = [{"reasoning": f"page {page}", **read(page)} for page in range(299)]
    task = await agent.run(
        [*turns, DONE], workspace=BOOK, model={"primary": SMALL}, budget={"max_steps": 300}
    )

    result = task.assert_succeeded().result
    assert [entry.input["offset"] for entry in result.trace] == list(range(1, 300))
    assert 5 <= len(task.of("compacted")) <= 30 and not refused()
    rewrites = 0
    asked = [body for body in task.requests if not is_summary_request(body)]
    for earlier, later in itertools.pairwise(asked):
        assert (later["messages"][0], later["tools"]) == (earlier["messages"][0], earlier["tools"])
        assert task.goal in later["messages"][1]["content"] and later["session_id"] == task.id
        rewrites += later["messages"][: len(earlier["messages"])] != earlier["messages"]
    assert rewrites == len(task.of("compacted"))
    paid = [event.usage.cost_usd for event in task.of("model_turn") + task.of("compacted")]
    assert all(paid) and result.usage.cost_usd == pytest.approx(sum(paid))


async def test_the_plan_outlives_a_result_that_overfills_the_window(agent):
    plan = call("todo_write", steps=[{"id": "1", "text": "Find the moral"}])
    flood = {"tool_calls": [read(page * 200, 200)["tool_calls"][0] for page in range(4)]}
    task = await agent.run([plan, flood, DONE], workspace=BOOK, model={"primary": SMALL})

    assert task.assert_succeeded().of("compacted")
    assert "Find the moral" in task.told and "Line 600 of" in task.told


async def test_an_overflow_that_was_not_foreseen_is_compacted(agent, own_model):
    primary = own_model()

    def overflow_then_fail(body):
        if body["model"] == primary:
            asyncio.get_running_loop().call_soon(agent.model.set_outage, primary, 404)
        return {**DONE, "faults": [{"status": 400, "message": "Context size has been exceeded."}]}

    turns = [read(0), read(1), overflow_then_fail]
    task = await agent.run(turns, workspace=BOOK, model={"primary": primary})

    assert len(task.assert_succeeded().of("compacted")) == 1
    # The overflow, the summary's failover, and the turn's own.
    assert [retry.next_model for retry in task.of("model_retry")] == [primary, FALLBACK, FALLBACK]


@pytest.mark.parametrize("status", [503, 404])
async def test_the_fallbacks_smaller_window_is_respected(agent, own_model, status):
    primary, refused = own_model(), refused_since(agent)

    def fail(body):
        agent.model.set_outage(primary, status)
        return read(12)

    turns = [*(read(page, 150) for page in range(10)), fail, read(13), DONE]
    task = await agent.run(turns, workspace=BOOK, model={"primary": primary, "fallback": SMALL})

    assert task.assert_succeeded().of("model_turn")[-1].model == SMALL
    assert (len(task.of("compacted")), task.result.steps, refused()) == (1, 13, [])


async def test_failed_attempts_are_in_the_usage(agent, own_model):
    fault = {"kind": "error", "usage": {"prompt_tokens": 10, "cost": 0.25}}
    turn = {**DONE, "usage": {"prompt_tokens": 100, "cost": 1}, "faults": [fault]}
    usage = (await agent.run([turn], model={"primary": own_model()})).result.usage
    assert (usage.prompt_tokens, usage.cost_usd) == (110, 1.25)

    turn["faults"] = [{**fault, "times": "always"}]
    failed = await agent.run([turn], model={"primary": own_model(), "fallback": ""})
    assert (failed.result.error.reason, failed.result.usage.cost_usd) == ("MODEL_UNAVAILABLE", 1)


async def test_an_unknown_price_is_unknown_and_refuses_a_cost_budget(agent):
    task = await agent.run([DONE], model={"primary": UNPRICED})
    assert task.result.usage.prompt_tokens and not task.result.usage.HasField("cost_usd")

    for model in ({"primary": UNPRICED}, {"fallback": UNPRICED}):
        error = await refusal(agent.run([DONE], model=model, budget={"max_cost_usd": 1}))
        assert (type(error), error.reason) == (InvalidArgumentError, "PRICE_UNKNOWN")


async def test_an_unknown_model_is_refused(agent):
    error = await refusal(agent.run([DONE], model={"primary": "no/such-model"}))
    assert error.reason == "UNKNOWN_MODEL" and "no/such-model" in error.message


async def test_the_cache_replays_a_task_for_its_tenant_until_it_is_cleared(agent):
    request = pb.RunTaskRequest(goal=agent.script([read(0), DONE]), workspace=BOOK)
    request.model.cache = True
    first, again = [await agent.submit(request).finish() for _ in range(2)]

    assert (again.result.output, again.result.trace) == ("Done.", first.result.trace)
    assert (len(again.requests), again.result.usage.cost_usd) == (2, 0)
    other = copy.copy(agent)
    other.metadata = (*agent.metadata, (TENANT_HEADER, "other"))
    assert (await other.rpc("ClearCache")).removed == 0
    assert len((await other.submit(request).finish()).requests) == 4
    assert (await agent.rpc("ClearCache")).removed == 2
    assert len((await agent.submit(request).finish()).requests) == 6


async def test_the_cache_has_a_size_and_a_lifetime(agent, stack, tmp_path):
    async def calls(agent, *goals):
        for goal in goals:
            await agent.submit(pb.RunTaskRequest(goal=goal, model={"cache": True})).finish()
        return len(agent.model.requests_for(goals[0]))

    one, two, three, four = (stack.script([DONE]) for _ in range(4))
    assert await calls(agent, one, two, one) == 1
    assert await calls(agent, three, one) == 1
    assert len(agent.model.requests_for(one)) == 2
    await agent.rpc("ClearCache")
    async with another_agent(stack, tmp_path, WORKCELL_MODEL_CACHE_SECONDS=0.000001) as forgetful:
        assert await calls(forgetful, four, four) == 2


async def test_an_answer_is_mended_until_it_fits_the_schema(agent):
    answers = ["Three.", '{"count": "three"}', '```json\n{"count": 3}\n```']
    task = await agent.run([{"text": text} for text in answers], output_schema=SCHEMA)

    assert MessageToDict(task.assert_succeeded().result.structured_output) == {"count": 3}
    assert "$.count: 'three' is not of type 'integer'" in task.told


async def test_mending_is_bounded_and_a_remote_schema_is_refused(agent):
    task = await agent.run([{"text": "{}"}] * 9, output_schema=SCHEMA)
    assert (task.result.error.reason, task.result.steps) == ("INVALID_OUTPUT", 3)

    remote = {"$ref": f"{agent.model.base_url}/models"}
    assert (await refusal(agent.run([DONE], output_schema=remote))).reason == "INVALID_SCHEMA"


async def test_a_request_picks_a_template(agent):
    task = await agent.run([DONE], template="review", variables={"language": "{{ Go }}"})
    assert task.requests[0]["messages"][0]["content"] == "You review {{ Go }} code."
    assert "'language'" in (await refusal(agent.run([DONE], template="review"))).message


async def test_a_secret_that_the_model_says_goes_no_further(agent):
    secret = "a-secret-that-spans-several-deltas"
    saying = {"text": f"It is {secret}.", "reasoning": secret, **bash(f"echo {secret} {MODEL_KEY}")}
    task = await agent.run(
        [saying, DONE], context=f"Use {secret}.", secrets=[secret], model={"cache": True}
    )
    task.assert_succeeded()

    files = b"".join(p.read_bytes() for p in agent.agent.data_dir.iterdir() if p.is_file())
    deltas = "".join(delta.text for delta in task.of("text_delta"))
    for value in (secret, MODEL_KEY):
        assert value not in f"{task.events} {task.requests} {deltas} {files}"
    await agent.rpc("ClearCache")


async def test_a_secret_is_masked_inside_json(agent):
    secret = 'pa"ss\\wörd-1234'
    task = await agent.run([{"text": json.dumps([secret])}], secrets=[secret])
    assert task.result.output == '["[secret]"]'


async def test_a_key_that_is_a_plain_word_damages_no_file(agent):
    task = await agent.run([call("write_file", path="a.css", content="display: none\n"), DONE])
    assert b"+display: none\n" in task.result.patch.diff
