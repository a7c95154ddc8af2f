"""An OTLP collector and a webhook's receiver, both on loopback."""

import asyncio
import base64
from contextlib import asynccontextmanager
from dataclasses import dataclass

import grpc
from fastapi import FastAPI, Request, Response
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from standardwebhooks import Webhook

from agent_service.frontends.server import serving_http
from tests.support.services import eventually
from workcell.settings import Settings

SECRET = "whsec_" + base64.b64encode(b"a-signing-key-for-the-tests-only").decode()


def serving_posts(path, endpoint):
    app = FastAPI()
    app.post(path)(endpoint)
    return serving_http(app, "127.0.0.1:0", Settings(), plaintext=True)


@dataclass
class Span:
    service: str
    name: str
    trace_id: str
    id: str
    parent_id: str
    failed: bool
    attributes: dict
    raw: bytes


def _plain(attributes):
    return {each.key: _value(each.value) for each in attributes}


def _value(value):
    found = getattr(value, value.WhichOneof("value"))
    return MessageToDict(found) if value.HasField("array_value") else found


class Collector:
    def __init__(self):
        self.spans, self._urls = [], {}

    @asynccontextmanager
    async def running(self):
        async def over_http(request: Request):
            await self.Export(otlp.ExportTraceServiceRequest.FromString(await request.body()), None)
            return Response()

        server = grpc.aio.server()
        otlp_grpc.add_TraceServiceServicer_to_server(self, server)
        self._urls["grpc"] = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            async with serving_posts("/v1/traces", over_http) as self._urls["http/protobuf"]:
                yield self
        finally:
            await server.stop(0)

    def variables(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self._urls[protocol],
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": 50,
            "no_proxy": "127.0.0.1",
        }

    async def Export(self, request, _context):
        for resource in request.resource_spans:
            service = _plain(resource.resource.attributes)["service.name"]
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                ids = (each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id))
                failed = span.status.code == span.status.STATUS_CODE_ERROR
                about = _plain(span.attributes), span.SerializeToString()
                self.spans.append(Span(service, span.name, *ids, failed, *about))
        return otlp.ExportTraceServiceResponse()

    def find(self, trace_id, name=""):
        return [s for s in self.spans if s.trace_id == trace_id and name in s.name]

    async def wait_for(self, trace_id, name, count=1):
        await eventually(lambda: len(self.find(trace_id, name)) >= count)
        return self.find(trace_id, name)


class Receiver:
    """Takes only what the standard's own library finds well signed."""

    def __init__(self, secret=lambda: SECRET):
        self.status, self.answering, self._secret = 204, asyncio.Event(), secret
        self.answering.set()
        self.tries, self.taken = [], {}

    @asynccontextmanager
    async def running(self):
        async def receive(request: Request):
            payload = Webhook(self._secret()).verify(await request.body(), dict(request.headers))
            self.tries.append(message_id := request.headers["webhook-id"])
            is_in_time = self.answering.is_set()
            await self.answering.wait()
            if self.status < 300 and is_in_time:
                self.taken[message_id] = payload
            return Response(status_code=self.status, headers={"location": "/hook"})

        async with serving_posts("/hook", receive) as url:
            self.variables = {
                "WORKCELL_WEBHOOK_URL": f"{url}/hook?key=in-the-url",
                "WORKCELL_WEBHOOK_SECRET": SECRET,
            }
            try:
                yield self
            finally:
                self.answering.set()
