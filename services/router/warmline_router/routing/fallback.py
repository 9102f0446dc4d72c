"""A cheaper model for a request that its own model has no room for, where one is configured."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import quote

from warmline import jsonio
from warmline.errors import WarmlineError
from warmline_router.admission import OVERLOADED
from warmline_router.messages import Parts, Request, Response
from warmline_router.reporting.metrics import FALLBACKS
from warmline_router.turn import Turn

Answer = Callable[[Request], Awaitable[Parts]]


def around(turn: Turn, parts: Parts, models: Mapping[str, str], answer: Answer) -> Parts:
    """The second try is a request of its own, so its answer is never stored as the first model's."""
    if not models or turn.untouched or turn.request.is_fallback or turn.request.options.warm:
        return parts
    asked = turn.document.get("model", "")
    model = next((to for name, to in models.items() if fnmatchcase(asked.lower(), name.lower())), asked)
    return parts if model == asked else _or_else(turn, parts, model, answer)


async def _or_else(turn: Turn, parts: Parts, model: str, answer: Answer) -> Parts:
    async with aclosing(parts):
        first = await anext(parts)
        if turn.status not in OVERLOADED:
            yield first
            async for part in parts:
                yield part
            return
    document = turn.document | {"model": model}
    request = replace(turn.request, body=jsonio.dumps(document), document=document, is_fallback=True)
    async with AsyncExitStack() as cleanup:
        second = None
        with suppress(WarmlineError):
            parts = await cleanup.enter_async_context(aclosing(await answer(request)))
            second = await anext(parts)
        if not isinstance(second, Response) or second.status >= 300:
            yield first  # The error that the client can act on is the one about its own model.
            return
        FALLBACKS.labels(model).inc()
        second.headers["x-warmline-fallback"] = quote(model, safe="/:@")
        yield second
        async for part in parts:
            yield part
