"""Puts a service on gRPC, and stands in for one that runs elsewhere.

A service is a plain object with one method for each RPC, in snake case: `await service.get_stats(request,
caller)`. The router calls that object, or a `Remote` with the same methods: see `clients.py`.
"""

import logging
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, NoReturn

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from warmline import errors
from warmline.auth import Caller, Gate
from warmline.rpc.status import rich_status
from warmline.runtime import TRACE_PARENT
from warmline.settings import MAX_BODY_BYTES

log = logging.getLogger(__name__)

# Compress carries two bodies, and a layout is a little larger than its request.
MAX_MESSAGE_BYTES = 3 * MAX_BODY_BYTES
MESSAGE_LIMITS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
]

_DEADLINE_SECONDS = 10.0
_LONGER_DEADLINES = {"Compress": 1800.0, "Lookup": 600.0, "RefreshDaily": 600.0, "Forget": 120.0}
_ERRORS_BY_CODE = {
    kind.code: kind
    for kind in vars(errors).values()
    if isinstance(kind, type) and issubclass(kind, errors.WarmlineError)
}

_Context = grpc.aio.ServicerContext[Any, Any]


def add_service(server: grpc.aio.Server, descriptor: ServiceDescriptor, service: object, gate: Gate) -> None:
    handlers = {
        method.name: _handler(method, getattr(service, method_name(method)), gate)
        for method in descriptor.methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(descriptor.full_name, handlers)])


class Remote:
    def __init__(self, descriptor: ServiceDescriptor, channel: grpc.aio.Channel, gate: Gate) -> None:
        for method in descriptor.methods:
            setattr(self, method_name(method), _remote_method(method, channel, gate))


def _remote_method(
    method: MethodDescriptor, channel: grpc.aio.Channel, gate: Gate
) -> Callable[[Message, Caller], Awaitable[Message]]:
    service, deadline = method.containing_service, _LONGER_DEADLINES.get(method.name, _DEADLINE_SECONDS)
    send: Any = channel.unary_unary(
        f"/{service.full_name}/{method.name}", _serialize, GetMessageClass(method.output_type).FromString
    )

    async def call(request: Message, caller: Caller) -> Message:
        metadata = gate.on_behalf_of(caller)
        if parent := TRACE_PARENT.get():
            metadata += (("traceparent", parent),)
        try:
            response: Message = await send(request, metadata=metadata, timeout=deadline)
        except grpc.aio.AioRpcError as error:
            raise _ERRORS_BY_CODE.get(error.code().name, errors.Unavailable)(error.details()) from None
        return response

    return call


def _handler(method: MethodDescriptor, implementation: Any, gate: Gate) -> "grpc.RpcMethodHandler[Any, Any]":
    async def identify(context: _Context) -> Caller:
        pairs: Any = context.invocation_metadata()
        metadata = dict(pairs)
        TRACE_PARENT.set(metadata.get("traceparent", ""))
        return await gate.identify_rpc(metadata)

    async def unary(request: Message, context: _Context) -> Any:
        try:
            return await implementation(request, await identify(context))
        except Exception as error:
            await _abort(context, error)

    async def streaming(request: Message, context: _Context) -> AsyncIterator[Any]:
        try:
            async with aclosing(implementation(request, await identify(context))) as responses:
                async for response in responses:
                    yield response
        except Exception as error:
            await _abort(context, error)

    parse = GetMessageClass(method.input_type).FromString
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(streaming, parse, _serialize)
    return grpc.unary_unary_rpc_method_handler(unary, parse, _serialize)


async def _abort(context: _Context, error: Exception) -> NoReturn:
    if not isinstance(error, errors.WarmlineError):
        log.error("An RPC failed", exc_info=error)
        error = errors.WarmlineError("an internal error was logged")
    status = rich_status(error)
    await context.abort(status.code, status.details, status.trailing_metadata)


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


def method_name(method: MethodDescriptor) -> str:
    return re.sub(r"(?<=.)(?=[A-Z])", "_", method.name).lower()
