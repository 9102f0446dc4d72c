"""Redraws docs/cache-stats.png from a simulated day: `pytest tests/stats/screenshot.py`."""

import random
import shutil
from pathlib import Path

from playwright.async_api import async_playwright

from tests.stats.chats import Chat
from tests.support import START, prose
from warmline.clock import VirtualClock
from warmline_cli.simulator import SimulatedProvider

PICTURE = Path(__file__).parents[2] / "docs" / "cache-stats.png"


async def simulate_a_day(start_gateway, data_dir):
    (data_dir / "gateway-bp2-daily.txt").write_text(prose(900, "daily"))
    clock, chance = VirtualClock(START - 7 * 3600), random.Random(3)
    provider = SimulatedProvider(clock.now, backends=3, reply=lambda body: prose(250), latency=0.02)
    prices = {"*sonnet*": {"input": 3, "output": 15}, "*opus*": {"input": 5, "output": 25}}
    gateway = await start_gateway(provider, clock=clock, upstreams=[{"name": "simulated"}], prices=prices)
    chats = [
        Chat(gateway, "claude-sonnet-4-6", 14_000, "companion"),
        Chat(gateway, "claude-opus-4-6", 9000, "writer"),
        Chat(gateway, "claude-sonnet-4-6", 6000, "tutor"),
    ]
    personas = {chat: chat.system for chat in chats}

    async def turn(chat):
        await chat.pause(chance.uniform(40, 200))
        note = f"<gateway_volatile_context>{prose(250, clock.now())}</gateway_volatile_context>"
        chat.system, chat.headers["x-warmline-session"] = f"{personas[chat]}\n{note}", chat.seed
        await chat.say(chance.randrange(150, 600))

    for sitting in range(11):
        for _ in range(chance.randrange(6, 20)):
            await turn(chats[sitting % 3])
        await chats[0].pause(chance.uniform(200, 1500))
    companion = chats[0]
    for _ in range(3):
        await turn(companion)
    companion.messages[-21]["content"] = "An edited reply."
    for _ in range(3):
        await turn(companion)
    return gateway


async def test_draw_the_picture(start_gateway, tmp_path):
    gateway = await simulate_a_day(start_gateway, tmp_path)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1180, "height": 800}, device_scale_factor=1.5)
        await page.goto(f"{gateway.url}/cache-stats?upstream=simulated&limit=6")
        end = await page.locator("#breakdown").bounding_box()
        await page.screenshot(
            path=PICTURE, full_page=True, clip={"x": 0, "y": 0, "width": 1180, "height": end["y"] - 1}
        )
