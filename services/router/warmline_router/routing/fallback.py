"""A cheaper model for a request that its own model has no room for, where one is configured."""

from collections.abc import Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from urllib.parse import quote

from warmline.errors import WarmlineError
from warmline_router.reporting.metrics import FALLBACKS
from warmline_router.request import Parts, Request, Response

Answer = Callable[[Request], Parts]


def with_fallback(request: Request, models: Mapping[str, str], answer: Answer) -> Parts:
    """The second try is a request of its own, so its answer is never stored as the first model's."""
    if not models or request.is_untouched or request.options.warm:
        return answer(request)
    asked = request.prompt.model
    model = next((to for name, to in models.items() if fnmatchcase(asked.lower(), name.lower())), asked)
    return answer(request) if model == asked else _or_else(request, model, answer)


async def _or_else(request: Request, model: str, answer: Answer) -> Parts:
    async with aclosing(answer(request)) as parts:
        first = await anext(parts)
        if not (isinstance(first, Response) and first.is_overloaded):
            yield first
            async for part in parts:
                yield part
            return
    prompt = request.prompt.for_model(model)
    other = replace(request, body=prompt.body, path=prompt.addressed(request.dialect.endpoint))
    async with aclosing(answer(other)) as parts:
        second = None
        with suppress(WarmlineError):
            second = await anext(parts)
        if not isinstance(second, Response) or second.status >= 300:
            yield first  # The error that the client can act on is the one about its own model.
            return
        FALLBACKS.labels(model).inc()
        second.headers["x-warmline-fallback"] = quote(model, safe="/:@")
        yield second
        async for part in parts:
            yield part
