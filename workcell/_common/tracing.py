"""OpenTelemetry traces. While they are off, nothing of OpenTelemetry is even imported."""

import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from workcell.errors import ConfigurationError, WorkcellError
from workcell.settings import read_environment

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

FLUSH_SECONDS = 2.0
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}

_tracer: "Tracer | None" = None


@contextmanager
def tracing(service_name: str) -> Iterator[None]:
    """Exports this process's spans for the length of the block, if OTEL_* variables ask for it."""
    global _tracer
    otel = {name: value for name, value in read_environment().items() if name.startswith("OTEL_")}
    os.environ.update(otel)  # the SDK reads no settings file
    if not (provider := _wanted(otel) and _provider(service_name, otel)):
        yield
        return
    _tracer = provider.get_tracer("workcell")
    try:
        yield
    finally:
        # The SDK would wait half a minute for a collector that is down.
        flush = threading.Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)


def _otlp(otel: Mapping[str, str], name: str) -> str | None:
    return otel.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or otel.get(f"OTEL_EXPORTER_OTLP_{name}")


def _wanted(otel: Mapping[str, str]) -> bool:
    exporters = otel.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp(otel, "ENDPOINT") else "")
    return "otlp" in exporters and otel.get("OTEL_SDK_DISABLED", "").lower() != "true"


def _provider(service_name: str, otel: Mapping[str, str]) -> Any:
    """None if it can't be had. The variables may be meant for another program, so we go on."""
    protocol = _otlp(otel, "PROTOCOL") or "grpc"
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        module = f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}.trace_exporter"
        processor = BatchSpanProcessor(import_module(module).OTLPSpanExporter())
    except (ImportError, KeyError):
        print(
            "warning: No traces are sent. They need the extra `otel`, and the OTLP protocol grpc "
            "or http/protobuf.",
            file=sys.stderr,
        )
        return None
    except (ValueError, OSError) as error:
        raise ConfigurationError(f"An OTEL_* variable is not valid: {error}") from None
    named = Resource.create({"service.name": service_name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=named, shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider


@contextmanager
def span(
    name: str,
    attributes: Mapping[str, Any],
    kind: Literal["INTERNAL", "SERVER", "CLIENT"] = "INTERNAL",
    *,
    parent: Mapping[str, str] | None = None,
    current: bool = True,
) -> Iterator["Span | None"]:
    """Gives None while traces are off. `parent` is headers, in place of the current span."""
    if not _tracer:
        yield None
        return
    from opentelemetry import trace

    context = None if parent is None else _propagator().extract(parent)
    started = _tracer.start_span(name, context, trace.SpanKind[kind], attributes)
    try:
        # An exception's message may quote a prompt, so only a reason is ever recorded.
        with (
            trace.use_span(started, record_exception=False, set_status_on_exception=False)
            if current
            else nullcontext()
        ):
            yield started
    finally:
        started.end()


def mark_failed(failed: "Span | None", error: BaseException | str) -> None:
    if failed:
        from opentelemetry.trace import StatusCode

        if not isinstance(error, str):
            error = error.reason if isinstance(error, WorkcellError) else type(error).__name__
        failed.set_attribute("error.type", error)
        failed.set_status(StatusCode.ERROR)


def trace_headers() -> dict[str, str]:
    """`traceparent` and `tracestate` for the current span, be it ours or the calling program's."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        _propagator().inject(headers)
    return headers


def _propagator() -> "TraceContextTextMapPropagator":
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()
