"""The pages, from a real gateway, in Chromium."""

import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.gateway import KEY
from tests.stats.chats import Chat, summarised_chat
from tests.stats.records import PRICES, Books, M, call, usage
from warmline.v1 import common_pb2 as common
from warmline_stats.pages.drawing import block_bars

expect.set_options(timeout=30_000)

# Anything that sticks out of the window, or has to be scrolled sideways.
CUT_OFF = """() => [...document.querySelectorAll("body *:not(svg *, option, input, select)")].filter((each) =>
    each.getBoundingClientRect().right > innerWidth
    || (each.clientWidth && each.scrollWidth > each.clientWidth + 1)
).map((each) => each.outerHTML.slice(0, 80))"""


@pytest.fixture
async def page(cleanup):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Chromium")
    playwright = await cleanup.enter_async_context(async_playwright())
    browser = await playwright.chromium.launch(executable_path=chromium)
    cleanup.push_async_callback(browser.close)
    return await browser.new_page()


async def sign_in(page, key):
    await page.get_by_label("The key that your client sends").fill(key)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def press(page, label, button):
    await page.get_by_text(label, exact=True).click()
    async with page.expect_navigation():
        await page.get_by_role("button", name=button).click()


async def refresh_until(page, locator):
    for _ in range(300):
        if await locator.is_visible():
            return
        await page.clock.fast_forward(4000)
        await page.wait_for_timeout(100)
    pytest.fail(f"{locator} never came")


async def test_the_page_fills_in_by_itself_but_never_under_a_reader(start_gateway, page):
    gateway, addresses, complaints = await start_gateway(), [], []
    page.on("request", lambda request: addresses.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    await page.clock.install()
    await page.goto(f"{gateway.url}/cache-stats?show=requests")
    await expect(page.locator(".empty")).to_contain_text(f"ANTHROPIC_BASE_URL={gateway.url}")
    chat, rows = Chat(gateway), page.locator(".call > summary")
    newer = page.get_by_role("button", name="Show the latest")
    await chat.say()
    await refresh_until(page, rows)

    await rows.hover()
    place = await rows.bounding_box()
    await chat.say()
    await refresh_until(page, newer)
    assert await rows.bounding_box() == place
    await newer.click()
    await expect(rows).to_have_count(2)

    await page.get_by_label("Request id").fill("half an id")
    await rows.last.press("Enter")
    await chat.say()
    await refresh_until(page, newer)
    await expect(rows.nth(1)).to_be_focused()
    await newer.click()
    await expect(rows).to_have_count(3)
    await expect(page.locator(".call[open]")).to_contain_text("Miss, building")
    await expect(page.get_by_label("Request id")).to_have_value("half an id")

    await page.get_by_label("Verdict").select_option("building")
    await page.get_by_role("button", name="Filter").click()
    await expect(rows).to_have_count(1)
    assert all(address.startswith(f"{gateway.url}/cache-stats") for address in addresses)
    assert complaints == []


async def test_two_tenants_sign_in_and_out(start_gateway, page):
    gateway, keys = await start_gateway(upstreams=[{"api_key": "sk-configured"}]), {}
    for tenant in ("ann", "bob"):
        chat = Chat(gateway, tokens=100)
        keys[tenant] = chat.key = await gateway.runtime.gate.create_key(tenant)
        chat.headers["x-warmline-session"] = f"The chat of {tenant}"
        await chat.say()
    await page.goto(gateway.url)
    for wrong, reason in (("wl-wrong", "unknown or revoked"), ("sk-wrong", "No request has been made")):
        await sign_in(page, wrong)
        await expect(page.get_by_role("alert")).to_contain_text(reason)
    for tenant, key in keys.items():
        await sign_in(page, key)
        await expect(page.locator("header")).to_contain_text(f"Signed in as {tenant}")
        await expect(page.locator(".conversation bdi")).to_have_text([f"The chat of {tenant}"])
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_role("heading")).to_have_text("Sign in to see your requests")
    assert await page.context.cookies() == []


async def test_a_summary_is_read_corrected_undone_and_deleted(start_gateway, page):
    chat = await summarised_chat(start_gateway, "They like tea.")

    async def next_request():
        await chat.talk(1)
        return chat.gateway.provider.received[-1].raw.decode()

    await page.goto(chat.gateway.url)
    await page.locator(".conversation").click()
    await expect(page.locator("#summary")).not_to_contain_text("tea")
    await sign_in(page, KEY)
    await expect(page.locator("#summary pre")).to_have_text("They like tea.")

    await page.get_by_text("Correct", exact=True).press("Enter")
    await expect(page.get_by_label("The summary's text")).to_be_focused()
    await page.get_by_label("The summary's text").fill("They like <b>coffee</b>.\nNo sugar.")
    await page.get_by_role("button", name="Save correction").click()
    await expect(page.locator("#summary pre")).to_contain_text("They like <b>coffee</b>.")
    assert "They like <b>coffee</b>.\\nNo sugar." in await next_request()

    await press(page, "Undo", "Undo this version")
    assert "They like tea." in await next_request()
    await press(page, "Delete", "Delete every version")
    assert "They like" not in await next_request()
    await press(page, "Summarise now", "Ask for a summary")
    await chat.talk(1)
    assert "They like tea." in await next_request()


async def test_every_screen_fits_a_phone_follows_dark_mode_and_keeps_text_as_text(start_gateway, page):
    gateway, odd = await start_gateway(prices=PRICES), '"><img src=x>' + "round" * 17
    await page.set_viewport_size({"width": 375, "height": 740})
    await page.goto(f"{gateway.url}/cache-stats")
    assert await page.evaluate(CUT_OFF) == []
    chat = Chat(gateway)
    chat.key, chat.headers["x-warmline-session"] = "", odd
    chat.system += f"<gateway_volatile_context>{odd}</gateway_volatile_context>"
    await Books(gateway.services["stats"], gateway.runtime).record(
        call(model=odd, session=odd, upstream=odd, request_id=odd, detail=odd),
        call(usage(written=1000 * M), verdict=common.VERDICT_PREFIX_CHANGED, missed_tokens=M),
        call(model="nobody-lists-this"),
        call(common.Usage(), status=529),
    )
    await chat.say()

    async def check():
        await page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        assert await page.evaluate(CUT_OFF) == []
        assert await page.locator("img").count() == 0

    for query in ("since=soon", "login", "show=requests", "show=conversations", ""):
        await page.goto(f"{gateway.url}/cache-stats?{query}")
        await check()
    await expect(page.locator("tbody tr", has_text="nobody-lists-this")).to_contain_text("unknown")
    await page.locator(".conversation").click()
    await page.get_by_text("Rename").click()
    await page.get_by_label("Title").fill(f"<{odd}")
    await page.keyboard.press("Enter")
    await expect(page.locator("h1")).to_have_text(f"<{odd}")
    await expect(page.locator(".call pre")).to_contain_text(odd)
    await check()
    await page.emulate_media(color_scheme="dark")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(19, 19, 18)")


def test_a_bar_lays_the_providers_counts_over_the_blocks():
    kinds = (common.BLOCK_KIND_BP1, 100), (common.BLOCK_KIND_BP4, 300), (common.BLOCK_KIND_VOLATILE, 20)
    blocks = [common.Block(kind=kind, tokens=tokens) for kind, tokens in kinds]
    bars = block_bars(call(usage(read=500, written=300, plain=30), blocks=blocks))
    assert [(bar.block.kind, [(span.kind, round(span.length)) for span in bar.spans]) for bar in bars] == [
        (common.BLOCK_KIND_BP1, [("read", 100)]),
        (common.BLOCK_KIND_BP4, [("read", 50), ("written", 50)]),
        (common.BLOCK_KIND_VOLATILE, [("plain", 100)]),
    ]
    assert sum(bar.width for bar in bars) == pytest.approx(100)
