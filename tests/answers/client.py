"""A caller of the answers service."""

import json
import os
from dataclasses import dataclass, replace

import pytest
import sqlalchemy as sa

from tests.support import eventually
from warmline.runtime import Runtime
from warmline.v1 import answers_pb2 as pb
from warmline.v1.answers_pb2_grpc import AnswersServiceStub


def asking(question, **fields):
    return {"model": "claude-sonnet-4-5", "max_tokens": 99, "messages": [user(question)]} | fields


def user(content):
    return {"role": "user", "content": content}


def saying(text, **fields):
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "content": [{"type": "text", "text": text}],
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 12, "output_tokens": 3},
    } | fields


def text_of(response):
    return json.loads(response.hit.reply)["content"][0]["text"] if response.HasField("hit") else None


@dataclass
class Client:
    stub: AnswersServiceStub
    runtime: Runtime
    key: str = "sk-first"

    def using(self, key):
        return replace(self, key=key)

    async def call(self, method, request):
        return await getattr(self.stub, method)(request, metadata=[("x-api-key", self.key)])

    async def lookup(self, body, **fields):
        body = json.dumps(asking(body) if isinstance(body, str) else body).encode()
        return await self.call("Lookup", pb.LookupRequest(body=body, **fields))

    async def store(self, miss, reply, session=""):
        reply = json.dumps(saying(reply) if isinstance(reply, str) else reply).encode()
        return (
            await self.call("Store", pb.StoreRequest(ticket=miss.ticket, reply=reply, session=session))
        ).refusal

    async def release(self, miss):
        await self.call("Release", pb.ReleaseRequest(ticket=miss.ticket))

    async def teach(self, body, reply, session="", **fields):
        assert await self.store(await self.lookup(body, refresh=True, **fields), reply, session) == ""

    async def peek(self, body, **fields):
        """Look up without staying the leader."""
        response = await self.lookup(body, **fields)
        if response.lease_seconds:
            await self.release(response)
        return response

    async def answer(self, body, **fields):
        return text_of(await self.peek(body, **fields))

    async def invalidate(self, **chosen):
        return (await self.call("Invalidate", pb.InvalidateRequest(**chosen))).answers

    async def with_model_loaded(self):
        offered = "SELECT name FROM pg_available_extensions WHERE name = 'vector'"
        if self.runtime.database.is_postgres and not await self.sql(offered):
            (pytest.fail if os.environ.get("CI") else pytest.skip)("this PostgreSQL has no pgvector")

        async def searches():
            return (await self.peek("Is the model loaded?", profile="faq")).searched_by_meaning

        await eventually(searches, seconds=90)
        return self

    async def sql(self, statement):
        def run(connection):
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

        return await self.runtime.database.run(run)
