"""The files in deploy/, checked by promtool, and by a Prometheus that scrapes real services."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest

from tests.integration.frontends.support import open_frontend
from tests.integration.telemetry.support import Receiver
from tests.support import command
from tests.support.sandboxes import private_service
from tests.support.services import ROOT, TOKEN, eventually
from tests.support.stack import DONE, bash, call, refusal

pytestmark = pytest.mark.slow
RULES = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/workcell.json").read_text())
VARIABLES = {"$job": "workcell.*", "$__rate_interval": "5m", "$__range": "5m"}
SELECTOR = r"\b(?:workcell_\w+|process_\w+|up)\b(?:\{.*?\})?"


def alert_names(path):
    return set(re.findall(r"\bWorkcell[A-Z]\w+", path.read_text()))


async def test_every_alert_passes_its_tests_and_is_documented():
    tested = await command.run("promtool", "test", "rules", RULES / "alerts_test.yml")

    assert tested.code == 0, tested.out + tested.err
    assert (
        alert_names(RULES / "alerts.yml")
        == alert_names(RULES / "alerts_test.yml")
        == alert_names(ROOT / "docs/operate/observability.md")
    )


class Prometheus:
    def __init__(self, http, url):
        self._http, self._url = http, url

    async def get(self, path, **params):
        reply = await self._http.get(f"{self._url}/api/v1/{path}", params=params)
        assert reply.status_code == 200, (params, reply.text)
        return reply.json()["data"]

    async def labels(self, expression):
        """Of each series that it gives."""
        return [each["metric"] for each in (await self.get("query", query=expression))["result"]]


async def do_some_of_everything(stack):
    for name in ("watched/down", "watched/up"):
        stack.model.add_model(name)
    stack.model.set_outage("watched/down", 503)
    await stack.run(
        [bash("true"), DONE],
        setup=["true"],
        model={"primary": "watched/down", "fallback": "watched/up"},
    )
    await stack.run([call("list_dir")] * 2, budget={"max_steps": 1})
    await refusal(stack.rpc("GetTask", task_id="missing"))


@pytest.fixture(scope="module")
async def prometheus(stack, tmp_path_factory):
    """With the example's configuration, but for the addresses and a shorter interval."""
    folder = tmp_path_factory.mktemp("monitored")
    async with (
        Receiver().running() as receiver,
        private_service(folder, WORKCELL_SANDBOX_METRICS_ADDRESS="127.0.0.1:0") as (sandbox, _),
        open_frontend(
            SimpleNamespace(model=stack.model, sandbox=sandbox),
            folder,
            WORKCELL_MODEL_RETRY_SECONDS=0.01,
            **receiver.variables,
        ) as frontend,
    ):
        lines = map(json.loads, sandbox.log().splitlines())
        (port,) = [line["port"] for line in lines if line["event"] == "serving_metrics"]
        config = (RULES / "prometheus.yml").read_text().replace("15s", "200ms")
        config = config.replace("127.0.0.1:8080", frontend.url.removeprefix("http://"))
        (folder / "prometheus.yml").write_text(config.replace(":9464", f":{port}"))
        (folder / "workcell-token").write_text(TOKEN)
        shutil.copy(RULES / "alerts.yml", folder)
        checked = await command.run("promtool", "check", "config", folder / "prometheus.yml")
        assert checked.code == 0, checked.out + checked.err
        server = await command.start(
            "prometheus",
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/series",
            "--web.listen-address=127.0.0.1:0",
        )
        try:
            said = await command.read_until(server.stderr, "Server is ready")
            address = re.search(r"Listening on.*address=(\S+)", said)[1]
            api = Prometheus(frontend.http, f"http://{address}")
            await do_some_of_everything(frontend.stack)
            await eventually(lambda: api.labels('workcell_calls_total{code="NOT_FOUND"}'))
            await do_some_of_everything(frontend.stack)  # so that counters are seen to rise
            await eventually(lambda: api.labels('workcell_calls_total{method="GetTask"} == 2'))
            await eventually(lambda: api.labels("rate(workcell_pool_claims_total[5m])"))
            yield api
        finally:
            server.terminate()
            await command.finish(server)


async def test_every_panel_has_data_with_the_labels_of_its_legend(prometheus):
    targets = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
    assert targets
    for target in targets:
        expression = re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], target["expr"])
        series = await prometheus.labels(expression)
        assert series, expression
        for label in re.findall(r"{{(\w+)}}", target.get("legendFormat", "")):
            assert any(label in each for each in series), expression

    jobs = re.fullmatch(r"label_values\((.*), job\)", DASHBOARD["templating"]["list"][1]["query"])
    assert len({each["job"] for each in await prometheus.labels(jobs[1])}) == 2


async def test_alerts_name_only_series_and_labels_that_are_served(prometheus):
    (group,) = (await prometheus.get("rules"))["groups"]
    assert {rule["name"] for rule in group["rules"]} == alert_names(RULES / "alerts.yml")
    for rule in group["rules"]:
        assert (rule["health"], rule["state"] != "firing") == ("ok", True), rule
        named = re.findall(r"\$labels\.(\w+)", str(rule["annotations"]))
        named += ", ".join(re.findall(r"by \((.*?)\)", rule["query"])).replace(",", " ").split()
        selectors = re.findall(SELECTOR, rule["query"])
        assert selectors
        for selector in selectors:
            # A healthy service has no server errors, so another code stands in for them.
            series = await prometheus.labels(selector.replace("INTERNAL", "NOT_FOUND"))
            assert series and set(named) <= series[0].keys(), (rule["name"], selector)
