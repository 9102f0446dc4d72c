"""`/v1/models` over several upstreams."""

import httpx
import pytest

from tests.gateway import KEY
from warmline_cli.serving.wiring import build_router
from warmline_router.http.app import HttpApp


def listing(*names):
    return httpx.Response(200, json={"data": [{"id": name} for name in names]})


@pytest.fixture
def list_models(start_runtime):
    """Each answer is one upstream's. Returns the response, and the requests that the upstreams got."""

    async def list_models(*answers, query="", **upstream):
        by_host, arrived = {f"relay{at}.test": answer for at, answer in enumerate(answers)}, []

        def answer(request):
            arrived.append(request)
            if isinstance(answer := by_host[request.url.host], Exception):
                raise answer
            return answer(request) if callable(answer) else answer

        upstreams = [{"url": f"http://{host}"} | upstream for host in by_host]
        runtime = await start_runtime(transport=httpx.MockTransport(answer), upstreams=upstreams)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(HttpApp(build_router(runtime)))) as client:
            return await client.get(
                f"http://localhost/v1/models?{query}", headers={"x-api-key": KEY}
            ), arrived

    return list_models


@pytest.mark.parametrize("mode", ["oai-passthrough", "anthropic-bp"])
@pytest.mark.parametrize(
    "fault",
    [
        httpx.ConnectError("refused"),
        httpx.ReadTimeout("silent"),
        httpx.Response(401, json={"error": "no"}),
        httpx.Response(302, headers={"location": "/login"}),
        httpx.Response(200, text="<html>"),
    ],
)
async def test_an_upstream_that_fails_is_left_out(list_models, fault, mode):
    response, _ = await list_models(fault, listing("a", "b"), listing("b", "c"), api_key="sk-own", mode=mode)
    assert [model["id"] for model in response.json()["data"]] == ["a", "b", "c"]


async def test_if_all_fail_the_client_gets_the_first_error(list_models):
    refusal = httpx.Response(401, json={"error": "no"})
    response, _ = await list_models(refusal, httpx.ConnectError("refused"), api_key="sk-own")
    assert (response.status_code, response.json()) == (401, {"error": "no"})


async def test_a_callers_own_key_goes_to_one_upstream(list_models):
    _, arrived = await list_models(listing("a"), listing("b"))
    assert [request.url.host for request in arrived] == ["relay0.test"]


def in_pages(names):
    def page(request):
        start = names.find(request.url.params.get("after_id", "?")) + 1
        shown = names[start : start + 2]
        ends = {"has_more": start + 2 < len(names), "last_id": shown[-1]}
        return httpx.Response(200, json={"data": [{"id": name} for name in shown]} | ends)

    return page


@pytest.mark.parametrize(
    ("lists", "query", "shown", "has_more"),
    [
        (["abcde"], "", "abcde", False),
        (["abc", "def"], "", "abcdef", False),
        (["abc", "def"], "limit=3&after_id=b", "cde", True),
        (["abc", "def"], "limit=3&after_id=e", "f", False),
        (["abc", "def"], "limit=2&before_id=e", "cd", True),
    ],
)
async def test_every_page_is_fetched_and_the_whole_is_paged_anew(list_models, lists, query, shown, has_more):
    response, _ = await list_models(*map(in_pages, lists), query=query, api_key="sk-own", mode="anthropic-bp")
    page = response.json()
    assert ("".join(model["id"] for model in page["data"]), page["has_more"]) == (shown, has_more)
