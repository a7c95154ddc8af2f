"""The HTTP API, and the list of what scoped tokens may do, against the protos."""

import re

from agent_service.frontends.app import open_app
from agent_service.frontends.http.paths import is_socket, route_of
from agent_service.settings import HttpSettings
from tests.support.services import ROOT
from workcell._server import scopes
from workcell.agent.v1 import agent_pb2
from workcell.sandbox.v1 import sandbox_pb2

RPCS = [
    rpc
    for file in (agent_pb2.DESCRIPTOR, sandbox_pb2.DESCRIPTOR)
    for service in file.services_by_name.values()
    for rpc in service.methods
]


async def test_every_rpc_of_both_services_has_a_route_of_its_own():
    async with open_app(None, HttpSettings()) as app:
        served = [
            (verb, route.path)
            for route in app.routes
            for verb in getattr(route, "methods", None) or ["GET"]
        ]
        described = app.openapi()

    assert len({rpc.name for rpc in RPCS}) == len({route_of(rpc) for rpc in RPCS}) == len(RPCS)
    for rpc in RPCS:
        verb, path = route_of(rpc)
        assert served.count((verb, path)) == 1, rpc.name
        assert set(re.findall(r"{(\w+)", path)) <= set(rpc.input_type.fields_by_name), rpc.name
        if not is_socket(rpc):
            assert described["paths"][path.replace(":path", "")][verb.lower()]["description"]
    referred = set(re.findall(r"#/components/schemas/([\w.]+)", str(described)))
    assert referred <= set(described["components"]["schemas"])


def test_the_guide_names_every_route():
    guide = (ROOT / "docs/guides/http.md").read_text()
    for rpc in RPCS:
        last_word = re.findall(r"/[a-z-]+", route_of(rpc)[1])[-1]
        assert re.search(rf"^\|.*{last_word}\b", guide, re.MULTILINE), rpc.name


def test_scopes_name_only_fields_that_exist():
    requests = {rpc.name: rpc.input_type for rpc in RPCS}
    for grants in (*scopes._READS.values(), *scopes._WRITES.values()):
        for method, fields in grants.items():
            assert set(fields.split()) <= set(requests[method].fields_by_name), method
