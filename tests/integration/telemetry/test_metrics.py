"""Prometheus's metrics, as a scraper reads them."""

import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.frontends.support import PausedTurn
from tests.support.services import ROOT, eventually
from tests.support.stack import DONE, bash, call, refusal
from workcell._server.metrics import MAX_LABEL_VALUES, BoundedLabel


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))

    def __call__(self, name, **labels):
        samples = (sample for family in self.families for sample in family.samples)
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"workcell_{name}" and labels.items() <= sample.labels.items()
        )


async def of_agent(frontend):
    return Scrape((await frontend.http.get("/metrics")).text)


async def of_sandbox(frontend):
    lines = map(json.loads, frontend.stack.sandbox.log().split("\n")[:-1])
    (port,) = [line["port"] for line in lines if line["event"] == "serving_metrics"]
    return Scrape((await frontend.http.get(f"http://127.0.0.1:{port}/metrics")).text)


async def test_tokens_cost_failovers_and_the_breaker(observed):
    stack = observed.stack
    for name in ("metered/down", "metered/up"):
        stack.model.add_model(name)
    stack.model.set_outage("metered/down", 503)
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 40, "cost": 0.25}
    before = await of_agent(observed)

    turns = [turn | {"usage": usage} for turn in (call("made_up_name"), DONE)]
    await stack.run(turns, model={"primary": "metered/down", "fallback": "metered/up"})

    now = await of_agent(observed)
    kinds = ("prompt", "completion", "cached")
    assert [now("tokens_total", model="metered/up", kind=kind) for kind in kinds] == [200, 20, 80]
    assert now("cost_usd_total", model="metered/up") == pytest.approx(0.5)
    assert now("failovers_total", from_model="metered/down") == 1
    assert [now("breaker_open", model=f"metered/{name}") for name in ("down", "up")] == [1, 0]
    assert now("model_call_seconds_count", model="metered/down", outcome="failed") == 3
    for name, labels in {
        "tasks_finished_total": {"status": "succeeded"},
        "tool_call_seconds_count": {"tool": "other", "outcome": "failed"},
    }.items():
        assert now(name, **labels) == before(name, **labels) + 1


async def test_the_queue_and_its_limit(observed):
    stack, held = observed.stack, PausedTurn()
    running = stack.start([held.turn])
    await held.asked.wait()
    queued = stack.start([DONE])
    await queued.until("started")
    assert (await refusal(stack.run([DONE]))).reason == "QUEUE_FULL"

    async def is_counted():
        now = await of_agent(observed)
        return now if now("tasks", status="queued") == now("tasks", status="running") == 1 else None

    now = await eventually(is_counted)
    assert now("limit_hits_total", limit="QUEUE_FULL") == 1
    assert now("calls_total", method="RunTask", code="RESOURCE_EXHAUSTED") == 1
    held.released.set()
    for task in (running, queued):
        await task.finish()


async def test_the_pool_and_a_commands_limit(observed):
    async def with_full_pool():
        now = await of_sandbox(observed)
        return now if now("pool_ready") == 1 else None

    before = await eventually(with_full_pool)
    await observed.stack.run([bash("sleep 9", timeout_seconds=1), DONE])

    now = await of_sandbox(observed)
    assert now("pool_claims_total", outcome="hit") == before("pool_claims_total", outcome="hit") + 1
    assert now("sandbox_limit_hits_total", limit="TIMEOUT") == 1
    assert now("sandboxes") == len(await observed.stack.sandboxes())


async def test_the_docs_list_every_metric(observed):
    families = [*(await of_agent(observed)).families, *(await of_sandbox(observed)).families]
    served = {
        each.name for each in families if re.fullmatch(r"workcell_\w+(?<!_created)", each.name)
    }
    page = (ROOT / "docs/operate/observability.md").read_text()

    assert served == set(re.findall(r"^\| `(workcell_\w+?)(?:_total)?`", page, re.M))


def test_a_label_takes_only_so_many_values():
    label = BoundedLabel()
    assert label("x" * 1000) == "other"
    assert len({label(str(number)) for number in range(1000)}) == MAX_LABEL_VALUES + 1
    assert label("0") == "0"
