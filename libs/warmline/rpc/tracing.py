"""OpenTelemetry traces. This wraps a process's parts from outside, so with traces off none of it is loaded.

Nothing that a caller or a provider wrote enters a span: no path of theirs, no header, no error message.
For the same reason only `traceparent` is passed on, without `tracestate` or baggage.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import aclosing, contextmanager
from http import HTTPMethod
from typing import Any
from urllib.parse import urlsplit

from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmline.asgi import App, Message, Receive, Send, decoded
from warmline.rpc.services import TRACE_PARENT, method_name
from warmline.runtime import Runtime
from warmline.upstreams.hosts import ENDPOINTS

_W3C = TraceContextTextMapPropagator()
_EXPORT_SECONDS = 3  # Also how long a collector that is away can delay an exit.
_UNTRACED = ("/healthz", "/readyz", "/metrics")
_ROUTES = (*ENDPOINTS.values(), "/messages/count_tokens", "/models", "/cache-stats", "/cache-stats.json")


class Tracing:
    """Traces the runtime's calls to providers, and keeps its background work in the trace that caused it."""

    def __init__(self, runtime: Runtime, service_name: str) -> None:
        exporter = OTLPSpanExporter(str(runtime.settings.cluster.traces_endpoint), timeout=_EXPORT_SECONDS)
        traces = TracerProvider(resource=Resource.create({"service.name": service_name}))
        traces.add_span_processor(BatchSpanProcessor(exporter))
        runtime.closing.push_async_callback(asyncio.to_thread, traces.shutdown)
        self._tracer = traces.get_tracer("warmline")
        self._trace_provider_calls(runtime)
        _carry_into_jobs(runtime)

    def around_app(self, app: App) -> App:
        async def traced(scope: Message, receive: Receive, send: Send) -> None:
            path = scope["path"].rstrip("/")
            if path.endswith(_UNTRACED):
                return await app(scope, receive, send)
            route = next((route for route in _ROUTES if path.endswith(route)), "/*")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "HTTP"
            attributes = {"http.request.method": method, "http.route": route}
            TRACE_PARENT.set(decoded(scope["headers"]).get("traceparent", ""))
            with self._span(f"{method} {route}", SpanKind.SERVER, attributes) as span:

                async def send_noting_status(message: Message) -> None:
                    if "status" in message:
                        _note_status(span, message["status"], errors_from=500)
                    await send(message)

                return await app(scope, receive, send_noting_status)

        return traced

    def trace_served(self, descriptor: ServiceDescriptor, service: object) -> None:
        for method in descriptor.methods:
            self._trace_method(method, service, SpanKind.SERVER)

    def trace_remote(self, descriptor: ServiceDescriptor, remote: object) -> None:
        for method in descriptor.methods:
            self._trace_method(method, remote, SpanKind.CLIENT)

    def _trace_method(self, method: MethodDescriptor, service: object, kind: SpanKind) -> None:
        call, service_name = getattr(service, method_name(method)), method.containing_service.full_name
        name = f"{service_name}/{method.name}"
        attributes = {"rpc.system": "grpc", "rpc.service": service_name, "rpc.method": method.name}

        async def unary(*arguments: object) -> object:
            with self._span(name, kind, attributes):
                return await call(*arguments)

        async def streaming(*arguments: object) -> AsyncIterator[object]:
            with self._span(name, kind, attributes):
                async with aclosing(call(*arguments)) as responses:
                    async for response in responses:
                        yield response

        setattr(service, method_name(method), streaming if method.server_streaming else unary)

    def _trace_provider_calls(self, runtime: Runtime) -> None:
        send = runtime.provider.send

        async def traced(url: str, *arguments: Any, **options: Any) -> Any:
            with self._span("upstream", SpanKind.CLIENT, {"server.address": urlsplit(url).hostname}) as span:
                reply = await send(url, *arguments, **options)
                _note_status(span, reply.status, errors_from=400)
                return reply

        runtime.provider.send = traced  # type: ignore[method-assign]

    @contextmanager
    def _span(self, name: str, kind: SpanKind, attributes: dict[str, Any]) -> Iterator[Span]:
        parent, own = TRACE_PARENT.get(), dict[str, str]()
        span = self._tracer.start_span(name, _W3C.extract({"traceparent": parent}), kind, attributes)
        _W3C.inject(own, set_span_in_context(span))
        TRACE_PARENT.set(own.get("traceparent", ""))
        try:
            yield span
        except Exception as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(StatusCode.ERROR)
            raise
        finally:
            TRACE_PARENT.set(parent)
            span.end()


def _carry_into_jobs(runtime: Runtime) -> None:
    spawn = runtime.spawn

    async def under(parent: str, job: Coroutine[Any, Any, object]) -> None:
        TRACE_PARENT.set(parent)
        await job

    runtime.spawn = lambda job: spawn(under(TRACE_PARENT.get(), job))  # type: ignore[method-assign]


def _note_status(span: Span, status: int, *, errors_from: int) -> None:
    span.set_attribute("http.response.status_code", status)
    if status >= errors_from:
        span.set_status(StatusCode.ERROR)
