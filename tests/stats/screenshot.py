"""Redraws docs/cache-stats.png from simulated chats: `pytest tests/stats/screenshot.py`."""

import random
import shutil
from pathlib import Path

from playwright.async_api import async_playwright

from tests.gateway import KEY
from tests.stats.chats import Chat
from tests.support import START, prose
from warmline.clock import VirtualClock
from warmline_cli.simulator import SimulatedProvider

PICTURE = Path(__file__).parents[2] / "docs" / "cache-stats.png"
SUMMARY = """The user is planning ten days in Portugal in May, by train, for two adults.

Decided
- Lisbon for four nights, then Coimbra and Porto.
- The budget is 2,400 euros, without flights.
- No car, and no more than one museum a day.

Still open
- Whether the Douro valley fits into one day.
- A quiet hotel in Porto, near the station."""


async def simulate_a_day(start_gateway):
    clock, chance = VirtualClock(START - 7 * 3600), random.Random(3)
    provider = SimulatedProvider(clock.now, backends=3, reply=lambda body: SUMMARY, latency=0.02)
    prices = {"*sonnet*": {"input": 3, "output": 15}, "*opus*": {"input": 5, "output": 25}}
    gateway = await start_gateway(
        provider,
        clock=clock,
        upstreams=[{"name": "simulated"}],
        prices=prices,
        summaries={"threshold_tokens": 24_000},
    )
    trip = Chat(gateway, "claude-sonnet-4-6", 9000, "trip")
    others = [Chat(gateway, "claude-opus-4-6", 9000, "writer"), Chat(gateway, tokens=6000, seed="tutor")]
    personas = {chat: chat.system for chat in (trip, *others)}
    trip.headers["x-warmline-session"] = "Trip to Portugal"

    async def talk(chat, turns):
        for _ in range(turns):
            await chat.pause(chance.uniform(40, 200))
            chat.system = f"{personas[chat]}\nThe time is now {chat.time}.\n{prose(200, 'rules')}"
            await chat.say(chance.randrange(200, 600))

    for chat in (*others, trip, *others):
        await talk(chat, chance.randrange(6, 12))
        await chat.pause(chance.uniform(200, 1500))
    await talk(trip, 17)
    await trip.pause(4200)
    await talk(trip, 3)
    return gateway


async def test_draw_the_picture(start_gateway):
    gateway = await simulate_a_day(start_gateway)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1180, "height": 800})
        await page.goto(f"{gateway.url}/cache-stats?conversation=Trip to Portugal&limit=3")
        await page.get_by_label("The key that your client sends").fill(KEY)
        await page.keyboard.press("Enter")
        await page.get_by_text("Correct", exact=True).wait_for()
        end = await page.locator(".paging").bounding_box()
        await page.screenshot(
            path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": 1180, "height": end["y"] - 1}
        )
