"""The recipes in docs/clients.md, and the habits of the apps that it names."""

import asyncio
import re
import sys
from pathlib import Path

import pytest

from tests.gateway import KEY

RECIPES = (Path(__file__).parents[2] / "docs/clients.md").read_text("utf-8")
SLIDERS = {"temperature": 0.7, "top_p": 0.9, "top_k": 40}


def snippet_under(heading):
    return re.search(rf"^## {heading}\n.*?^```python\n(.*?)^```", RECIPES, re.DOTALL | re.MULTILINE)[1]


@pytest.mark.parametrize("heading", ["Anthropic SDK", "OpenAI SDK"])
async def test_an_sdk_recipe_reads_the_cache_on_its_second_turn(start_gateway, heading):
    gateway = await start_gateway(mode="anthropic-bp")
    program = snippet_under(heading).replace("http://127.0.0.1:8787", gateway.url)
    assert gateway.url in program
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", program, env={"ANTHROPIC_API_KEY": KEY}, stdout=asyncio.subprocess.PIPE
    )
    printed, _ = await process.communicate()

    assert process.returncode == 0
    first, second = gateway.provider.usages
    assert second.read == first.written > 2000
    assert re.findall(r"\d+", printed.decode()) == ["0", str(second.read)]


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        ("claude-sonnet-4-6", {"temperature", "top_k"}),
        ("claude-opus-4-6", {"temperature", "top_k"}),
        ("claude-opus-4-7", set()),
        ("claude-sonnet-5", set()),
        ("claude-opus-5-5", set()),
    ],
)
async def test_a_chat_app_that_always_sends_its_sliders_can_use_any_claude_model(start_gateway, model, kept):
    gateway = await start_gateway(mode="anthropic-bp")
    body = {"model": model, "max_tokens": 50, "messages": [{"role": "user", "content": "Hello."}]} | SLIDERS

    assert (await gateway.post(body, "/v1/chat/completions")).status_code == 200
    (arrived,) = gateway.provider.received
    assert arrived.body.keys() & SLIDERS.keys() == kept


async def test_a_messages_client_gets_the_providers_own_refusal_of_its_sliders(start_gateway):
    gateway = await start_gateway()
    body = {"model": "claude-opus-5-5", "max_tokens": 50, "messages": [{"role": "user", "content": "Hello."}]}

    response = await gateway.post(body | SLIDERS)
    assert response.status_code == 400
    assert "temperature" in response.json()["error"]["message"]
