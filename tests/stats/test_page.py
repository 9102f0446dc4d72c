"""The page, from a real gateway, in Chromium."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.stats.chats import Chat
from tests.stats.records import PRICES, Books, M, call, usage
from warmline.v1 import common_pb2 as common
from warmline_stats.pages.drawing import block_bars

PATIENCE_MS = 30_000


@pytest.fixture
async def page(cleanup):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Chromium")
    playwright = await cleanup.enter_async_context(async_playwright())
    browser = await playwright.chromium.launch(executable_path=chromium)
    cleanup.push_async_callback(browser.close)
    return await browser.new_page()


async def test_the_page_starts_empty_fills_in_by_itself_and_loads_nothing_else(start_gateway, page):
    gateway, addresses, complaints = await start_gateway(), [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    await page.clock.install()
    await page.goto(f"{gateway.url}/cache-stats")
    await expect(page.locator(".empty")).to_contain_text(f"ANTHROPIC_BASE_URL={gateway.url}")

    async def after_a_turn(rows):
        await chat.say()
        while await page.locator(".call").count() < rows:
            await page.clock.fast_forward(4000)
            await page.wait_for_timeout(100)

    chat = Chat(gateway)
    await after_a_turn(1)
    await page.locator(".call summary").click()
    await after_a_turn(2)
    await expect(page.locator(".call[open]")).to_contain_text("building")
    await expect(page.locator(".call").first).to_contain_text("added markers")
    assert await page.locator(".call").first.locator("rect.read").count() == 2

    await page.get_by_role("link", name="Building").click()
    await expect(page.locator(".call")).to_have_count(1, timeout=PATIENCE_MS)
    assert all(address.startswith(f"{gateway.url}/cache-stats") for address in addresses)
    assert complaints == []


async def test_it_fits_a_phone_follows_dark_mode_and_keeps_text_as_text(start_gateway, page):
    gateway = await start_gateway(prices=PRICES)
    odd = '"><img src=x>' + "round" * 20
    await Books(gateway.services["stats"], gateway.runtime).record(
        call(model=odd, session=odd, upstream=odd, request_id=odd, detail=odd),
        call(usage(written=M), verdict=common.VERDICT_PREFIX_CHANGED, missed_tokens=M),
        call(model="nobody-lists-this"),
        call(common.Usage(), status=529),
    )
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.goto(f"{gateway.url}/cache-stats")
    await page.locator(".call summary").last.click()
    assert await page.evaluate("document.documentElement.scrollWidth") == 360
    assert await page.locator("img").count() == 0
    await expect(page.locator("tbody tr", has_text="nobody-lists-this")).to_contain_text("unknown")
    await page.locator("tbody").get_by_role("link", name=odd).click()
    await expect(page.locator(".filters")).to_contain_text(odd, timeout=PATIENCE_MS)
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(19, 19, 18)")


def test_a_bar_lays_the_providers_counts_over_the_blocks():
    kinds = (common.BLOCK_KIND_BP1, 100), (common.BLOCK_KIND_BP4, 300), (common.BLOCK_KIND_VOLATILE, 20)
    blocks = [common.Block(kind=kind, tokens=tokens) for kind, tokens in kinds]
    bars = block_bars(call(usage(read=500, written=300, plain=30), blocks=blocks))
    assert [(bar.name, [(span.kind, round(span.length)) for span in bar.spans]) for bar in bars] == [
        ("BP1", [("read", 100)]),
        ("BP4", [("read", 50), ("written", 50)]),
        ("vol.", [("plain", 100)]),
    ]
    assert sum(bar.width for bar in bars) == pytest.approx(100)
