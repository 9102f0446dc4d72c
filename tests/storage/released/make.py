"""Made `warmline.sql` and `known.json`: a data folder as release bb8886f wrote it, and what it was told.

It runs only in a checkout of that release, as `python -m pytest -c pyproject.toml -p tests.conftest
--noconftest PATH/make.py`. The provider is the simulated one, and all text is made up.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.gateway import Gateway, serving
from warmline.clock import VirtualClock
from warmline.v1 import summarizer_pb2 as pb
from warmline.v1.summarizer_pb2_grpc import SummarizerServiceStub
from warmline_cli.simulator import SimulatedProvider

HERE = Path(__file__).parent
NOW = 1_790_000_000.0
MASTER_KEY = "the master key of the released data folder"
DAILY = "The ferry leaves at nine today."
CORRECTION = "Ada keeps bees, not wasps."
SETTINGS = {
    "master_key": MASTER_KEY,
    "summaries": {"threshold_tokens": 3000},
    "upstreams": [{"url": f"http://{name}.test", "api_key": "pool-key"} for name in ("east", "west")],
}


def chat(topic, turns, **fields):
    said = [f"Line {number} on {topic}. " + "So it goes. " * 36 for number in range(2 * turns - 1)]
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
    system = f"You talk of {topic}. " + "Be kind. " * 520
    return {"model": "claude-sonnet-4-6", "max_tokens": 50, "system": system, "messages": messages} | fields


def summarised(session):
    return {"x-warmline-session": session, "x-warmline-compaction": "on"}


def thinking(note, *later):
    body = chat("tides", 1, model="claude-opus-5-5", thinking={"type": "adaptive"})
    body["system"] += f"\n<gateway_volatile_context>{note}</gateway_volatile_context>"
    body["messages"] += later
    return body


async def start(start_runtime, cleanup, now):
    """The provider has no socket, since its address is part of a stored answer's key."""
    clock = VirtualClock(now)
    provider = SimulatedProvider(clock.now)
    runtime = await start_runtime(clock, provider.transport(), http_port=0, grpc_port=0, **SETTINGS)
    running = await cleanup.enter_async_context(serving(runtime))
    gateway = Gateway(running.url, running.grpc_address, provider, cleanup)
    gateway.runtime, gateway.services = runtime, running.services
    return gateway


async def test_make(start_runtime, cleanup, tmp_path):
    (tmp_path / "gateway-bp2-daily.txt").write_text(DAILY)
    gateway = await start(start_runtime, cleanup, NOW)
    key, revoked = [await gateway.runtime.gate.create_key("ada") for _ in range(2)]
    await gateway.runtime.gate.revoke_key(revoked)
    await gateway.runtime.gate.move_tenant("ada", "sk-moved")
    stub, as_ada = SummarizerServiceStub(gateway.channel), [("x-api-key", key)]

    async def post(body, headers=None):
        await gateway.runtime.advance_to(gateway.runtime.clock.now() + 10)
        reply = await gateway.post(body, headers=headers, key=key)
        await gateway.settle()
        assert reply.status_code == 200
        return reply

    for topic in ("bees", "boats", "kites"):
        await post(chat(topic, 14), summarised(topic))
    await stub.CorrectSummary(pb.CorrectSummaryRequest(session="bees", text=CORRECTION), metadata=as_ada)
    await stub.UndoSummary(pb.UndoSummaryRequest(session="kites"), metadata=as_ada)
    served = {topic: await post(chat(topic, 15), summarised(topic)) for topic in ("bees", "boats")}
    for turns in (1, 2):
        await post(chat("maps", turns))
    with closing(sqlite3.connect(tmp_path / "warmline.db")) as database:
        [session] = database.execute("SELECT session FROM usage_calls ORDER BY id DESC").fetchone()
    known = {
        "key": key,
        "revoked": revoked,
        "summaries": {topic: reply.headers["x-warmline-summary"] for topic, reply in served.items()},
        "session": session,
        "thought": (await post(thinking("It is low tide."))).json()["content"],
        "answer": (await post(chat("stars", 1), {"x-warmline-answers": "exact"})).json()["content"],
    }
    gateway.provider.quirks.refuse_markers = True
    await post(chat("rain", 1, model="claude-sonnet-4-5"))
    known["totals"] = await gateway.totals(key)
    for chore in gateway.runtime._last_chores:
        await chore()
    with closing(sqlite3.connect(tmp_path / "warmline.db")) as database:
        (HERE / "warmline.sql").write_text("\n".join(database.iterdump()) + "\n")
    (HERE / "known.json").write_text(json.dumps(known, indent=2) + "\n")
