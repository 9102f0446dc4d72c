"""Simulated self-hosted servers, which can be stopped and started again on the same port."""

import asyncio

from uvicorn import Config
from uvicorn.server import ServerState

from tests.router.bodies import CHAT, chat_body
from tests.support import free_port
from warmline import asgi
from warmline_cli.simulator import SimulatedProvider
from warmline_cli.simulator.hosting import _Protocol

OPEN_MODEL = "llama-4"


class Member:
    def __init__(self, name):
        self.name, self.port, self.health, self.metrics = name, free_port(), 200, ""
        self.provider, self.checks = SimulatedProvider(reply=lambda _: name), []

    @property
    def upstream(self):
        return {"url": f"http://127.0.0.1:{self.port}", "name": self.name, "api_key": f"sk-{self.name}"}

    async def start(self):
        config, self._state = Config(self._app, interface="asgi3", ws="none", log_config=None), ServerState()
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Protocol(config, self._state, {}), "127.0.0.1", self.port
        )

    async def stop(self):
        self._server.close()
        for connection in list(self._state.connections):
            connection.transport.abort()
        await asyncio.gather(*self._state.tasks)
        await asyncio.sleep(0.01)  # One turn of the loop, in which the gateway sees its connections close.

    async def _app(self, scope, receive, send):
        if scope["method"] != "GET":
            return await self.provider(scope, receive, send)
        self.checks.append((scope["path"], asgi.decoded(scope["headers"])))
        return await asgi.respond(send, self.health, {}, self.metrics.encode())


def pool_of(members):
    return [member.upstream for member in members]


def send_turn(gateway, session, turn=1, **fields):
    body = chat_body(turn, **{"model": OPEN_MODEL} | fields)
    return gateway.post(body, CHAT, {"x-warmline-session": str(session)})


async def served_by(gateway, session, turn=1, **fields):
    response = await send_turn(gateway, session, turn, **fields)
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def named(members, name):
    return next(member for member in members if member.name == name)
