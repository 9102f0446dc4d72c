import json
import subprocess
import sys
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from tests.gateway import KEY, METADATA
from tests.router.bodies import messages_body
from tests.support import eventually
from warmline.v1.router_pb2 import StreamRequest

TRACE, CALLERS_SPAN, PLANTED = "5a" * 16, "6b" * 8, "planted"
PARENT = {"traceparent": f"00-{TRACE}-{CALLERS_SPAN}-01"}


class Collector:
    """An OTLP receiver."""

    def __init__(self):
        self.raw, self.spans = b"", []

    async def Export(self, request, _context):
        self.raw += request.SerializeToString()
        for group in request.resource_spans:
            [service] = (
                each.value.string_value for each in group.resource.attributes if each.key == "service.name"
            )
            self.spans += [
                SimpleNamespace(label=f"{service}: {span.name.rpartition('.')[2]}", span=span)
                for scope in group.scope_spans
                for span in scope.spans
            ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def parents(self):
        """Each span of the caller's trace, with its parent."""
        spans = [each for each in self.spans if each.span.trace_id.hex() == TRACE]
        labels = {each.span.span_id.hex(): each.label for each in spans} | {CALLERS_SPAN: "caller"}
        return {each.label: labels.get(each.span.parent_span_id.hex()) for each in spans}


@pytest.fixture
async def collector(cleanup, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    server, collector = grpc.aio.server(), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.settings = {"traces_endpoint": f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"}
    await server.start()
    cleanup.push_async_callback(server.stop, None)
    return collector


async def test_one_trace_spans_real_processes_and_holds_no_key_or_text(collector, start_processes):
    gateway = await start_processes(split=True, cluster=collector.settings)
    body = messages_body(messages=[{"role": "user", "content": PLANTED}], stream=True)
    headers = PARENT | dict.fromkeys(("x-warmline-session", "user-agent"), PLANTED)
    headers |= dict.fromkeys(("tracestate", "baggage"), f"note={PLANTED}")
    assert (await gateway.post(body, f"/v1/messages?{PLANTED}", headers)).status_code == 200
    front = "warmline-router: POST /messages"
    expected = {front: "caller", "warmline-router: upstream": front}
    for service, method in (
        ("summarizer", "GetContext"),
        ("assembler", "Assemble"),
        ("assembler", "Observe"),
    ):
        name = f"{service.title()}Service/{method}"
        expected |= {
            f"warmline-router: {name}": front,
            f"warmline-{service}: {name}": f"warmline-router: {name}",
        }
    await eventually(lambda: expected.items() <= collector.parents().items())

    await gateway.http.get(f"/{PLANTED}")
    await gateway.http.get("/cache-stats.json", params={"tenant": PLANTED, "since": PLANTED})
    failed = {"warmline-stats: StatsService/GetPage", "warmline-router: StatsService/GetPage"}
    await eventually(
        lambda: (
            failed
            <= {each.label for each in collector.spans if each.span.status.code == Status.STATUS_CODE_ERROR}
        )
    )
    assert "warmline-router: GET /*" in {each.label for each in collector.spans}
    assert PLANTED.encode() not in collector.raw and KEY.encode() not in collector.raw


async def test_in_one_process_a_grpc_stream_joins_its_callers_trace(collector, start_gateway):
    gateway = await start_gateway(cluster=collector.settings)
    request = StreamRequest(body=json.dumps(messages_body()).encode())
    parts = [part async for part in gateway.router.Stream(request, metadata=(*METADATA, *PARENT.items()))]
    assert parts[0].status == 200
    front = "warmline: RouterService/Stream"
    expected = {front: "caller", "warmline: AssemblerService/Assemble": front, "warmline: upstream": front}
    await eventually(lambda: expected.items() <= collector.parents().items())
    assert "traceparent" not in gateway.provider.received[-1].headers


WITHOUT_THE_EXTRA = """
import asyncio, sys
sys.modules["opentelemetry"] = None
from warmline.runtime import open_runtime
from warmline.settings import Settings
from warmline_cli.serving.servers import serving

async def serve(**cluster):
    settings = Settings(data_dir=".", http_port=0, grpc_port=0, cluster=cluster)
    async with open_runtime(settings) as runtime, serving(runtime):
        print("served")

asyncio.run(serve())
asyncio.run(serve(traces_endpoint=sys.argv[1]))
"""


async def test_only_traces_need_the_extra(collector, tmp_path):
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA, collector.settings["traces_endpoint"]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "served\n"
    assert "traces need the `otel` extra" in done.stderr
