"""One trace from the caller through both services, and logs that name the task."""

import json
import secrets
import sys

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.support import command
from tests.support.services import TOKEN, clean_environment
from tests.support.stack import DONE, another_agent, bash, call
from workcell import Client


def traced(stack):
    """Makes the stack's next calls part of a new trace, and gives its id."""
    trace_id = secrets.token_hex(16)
    stack.metadata = (stack.metadata[0], ("traceparent", f"00-{trace_id}-{'1' * 16}-01"))
    return trace_id


async def test_one_trace_runs_from_the_client_to_the_sandbox_with_no_text(observed, collector):
    usage = {"prompt_tokens": 120, "completion_tokens": 7, "cached_tokens": 100}
    first = bash("echo private-words") | {"usage": usage, "faults": [503]}
    goal = observed.script([first, call("read_file", path="private-name"), DONE])
    with TracerProvider().get_tracer("caller").start_as_current_span("job") as job:
        async with Client(observed.agent.address, token=TOKEN, plaintext=True) as client:
            await client.run(goal)
    trace_id = f"{job.get_span_context().trace_id:032x}"

    (rpc,), (agent,), (tool,), (execution,), (failed_tool,), _ = [
        await collector.wait_for(trace_id, name)
        for name in ("/RunTask", "invoke_agent", "tool bash", "/Exec", "tool read_file", "/ReadF")
    ]
    assert rpc.parent_id == f"{job.get_span_context().span_id:016x}"
    assert (agent.parent_id, tool.parent_id, execution.parent_id) == (rpc.id, agent.id, tool.id)
    assert (agent.service, execution.service) == ("workcell-agent", "workcell-sandbox")
    assert len({each.attributes["workcell.task_id"] for each in (rpc, agent, execution)}) == 1

    failed, chat, *rest = collector.find(trace_id, "chat ")
    assert {each.parent_id for each in (failed, chat, *rest)} == {agent.id} and len(rest) == 2
    assert [each.failed for each in (failed, failed_tool, chat, tool, agent)] == [1, 1, 0, 0, 0]
    assert chat.name == f"chat {chat.attributes['gen_ai.request.model']}"
    assert [
        chat.attributes[f"gen_ai.usage.{name}_tokens"]
        for name in ("input", "output", "cache_read.input")
    ] == list(usage.values())
    for span in collector.find(trace_id):
        assert b"private-" not in span.raw and goal.encode() not in span.raw
    assert_conventional(collector.find(trace_id))


def assert_conventional(spans):
    used = {name for span in spans for name in span.attributes if name.startswith("gen_ai.")}
    assert used <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    operations = {each.value for each in gen_ai_attributes.GenAiOperationNameValues}
    for span in spans:
        if operation := span.attributes.get("gen_ai.operation.name"):
            assert operation in operations and span.name.startswith(operation)


async def test_http_carries_a_trace_and_a_failed_task_is_marked(observed, collector):
    trace_id = secrets.token_hex(16)
    request = {"goal": observed.script([call("nothing"), DONE]), "budget": {"max_steps": 1}}
    headers = {"traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    await observed.http.post("/run-task", json=request, headers=headers)

    (agent,) = await collector.wait_for(trace_id, "invoke_agent")
    assert agent.failed and agent.attributes["error.type"] == "MAX_STEPS"
    assert (await observed.http.get("/tasks", headers={"traceparent": "rubbish"})).is_success


async def test_a_trace_survives_a_kill_and_holds_masked_text_if_asked(
    observed, collector, tmp_path
):
    variables = collector.variables("grpc") | {"WORKCELL_TRACE_CONTENT": 1}
    variables["OTEL_SERVICE_NAME"] = "renamed"
    async with another_agent(observed.stack, tmp_path, **variables) as stack:
        trace_id = traced(stack)
        turns = [
            call("ask"),
            bash("echo hun''ter2-secret | tee out"),
            {"text": "Bye hunter2-secret"},
        ]
        task = stack.start(turns, client_tools=[{"name": "ask"}], secrets=["hunter2-secret"])
        needed = await task.until("input_needed")
        (before,) = await collector.wait_for(trace_id, "invoke_agent")
        await stack.agent.kill()
        await stack.agent.start()
        traced(stack)  # the answer's own trace is not the task's
        await task.answer(needed, output="7")
        task.reconnect()
        (await task.finish()).assert_succeeded()

    # The service has stopped, and has sent its last spans first.
    assert {span.parent_id for span in collector.find(trace_id, "invoke_agent")} == {
        before.parent_id
    }
    (tool,), (execution,) = [await collector.wait_for(trace_id, n) for n in ("tool bash", "/Exec")]
    assert (tool.service, execution.parent_id) == ("renamed", tool.id)
    assert "[secret]" in tool.attributes["gen_ai.tool.call.result"]
    last = collector.find(trace_id, "chat ")[-1].attributes
    asked, said = (json.loads(last[f"gen_ai.{way}.messages"]) for way in ("input", "output"))
    assert asked[0]["parts"] == [{"type": "text", "content": task.goal}]
    assert said[0]["parts"] == [{"type": "text", "content": "Bye [secret]"}]
    assert not any(b"hunter2" in span.raw for span in collector.find(trace_id))
    assert_conventional(collector.find(trace_id))


async def test_while_traces_are_off_nothing_of_them_is_imported():
    code = """
import sys, agent_service.main, sandbox_service.main, workcell._client.client
from workcell._common.tracing import span, trace_headers, tracing
with tracing("service"), span("name", {}) as nothing:
    print(nothing, trace_headers(), [name for name in sys.modules if "opentelemetry" in name])
"""
    off = {"OTEL_SDK_DISABLED": "true", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}
    ended = await command.run(sys.executable, "-c", code, env=clean_environment(**off))

    assert ended.out == "None {} []\n", ended


async def test_both_services_logs_are_json_that_names_the_task(stack):
    task = await stack.run([bash("sleep 9", timeout_seconds=1), DONE])

    for service, event in ((stack.agent, "model_call"), (stack.sandbox, "limit_hit")):
        lines = [json.loads(line) for line in service.log().split("\n")[:-1]]
        own = [line for line in lines if line.get("task_id") == task.id]
        assert {line["tenant"] for line in own if line["event"] == event} == {"operator"}
