"""Kubernetes's external metrics API, standing in for Prometheus and its adapter.

Each answer comes from a replica's real /metrics, and the cluster's own controller acts on it.
"""

import re
import ssl
from contextlib import asynccontextmanager
from datetime import UTC, datetime

import aiohttp
import trustme
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.kubernetes.chart.support import manifest
from tests.support.ports import free_port
from tests.support.services import AUTH

GROUP, VERSION = "external.metrics.k8s.io", "v1beta1"
API = f"{GROUP}/{VERSION}"
LIST = "ExternalMetricValueList"


def _application(scrape):
    async def resources(_):
        # Clients take an empty list for a failure, and no namespace could then be deleted.
        metric = {"name": "workcell_tasks", "namespaced": True, "kind": LIST, "verbs": ["get"]}
        kind = {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": API}
        return web.json_response(kind | {"resources": [metric]})

    async def values(request):
        name, now = request.match_info["name"], f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
        label, wanted = re.fullmatch(r"(\w+) in \((.*)\)", request.query["labelSelector"]).groups()
        items = [
            {"metricName": name, "timestamp": now, "value": str(int(sample.value))}
            for family in text_string_to_metric_families(await scrape())
            for sample in family.samples
            if sample.name == name and sample.labels[label] in wanted.split(",")
        ]
        kind = {"kind": LIST, "apiVersion": API}
        return web.json_response(kind | {"items": items})

    application = web.Application()
    application.router.add_get(f"/apis/{API}", resources)
    application.router.add_get(f"/apis/{API}/namespaces/{{namespace}}/{{name}}", values)
    return application


@asynccontextmanager
async def external_metrics(release):
    trusting = ssl.create_default_context(cafile=release.ca_path)
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("localhost").configure_cert(serving)

    async def scrape():
        url, tls = f"https://{release.ip}:8080/metrics", {"server_hostname": release.host}
        async with aiohttp.ClientSession(headers=dict(AUTH), raise_for_status=True) as session:
            return await (await session.get(url, ssl=trusting, **tls)).text()

    runner, port = web.AppRunner(_application(scrape)), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port, ssl_context=serving).start()
    # The API server is on this network too.
    here = {"type": "ExternalName", "externalName": "localhost"}
    spec = {
        "service": {"namespace": release.namespace, "name": "metrics", "port": port},
        "group": GROUP,
        "version": VERSION,
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 100,
        "versionPriority": 100,
    }
    await release.create(
        manifest("v1", "Service", "metrics", spec=here),
        manifest("apiregistration.k8s.io/v1", "APIService", f"{VERSION}.{GROUP}", spec=spec),
    )
    try:
        yield
    finally:
        await release.kubectl("delete", f"apiservice/{VERSION}.{GROUP}", "service/metrics")
        await runner.cleanup()
