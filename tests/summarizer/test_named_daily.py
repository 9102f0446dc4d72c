"""A daily text for each character or team."""

import json
import re

import grpc
import pytest
from click.testing import CliRunner
from pydantic import ValidationError

from tests.router.bodies import messages_body
from tests.support import START
from warmline.errors import Misconfigured, Unavailable
from warmline.v1.common_pb2 import Options
from warmline.v1.router_pb2 import CompleteRequest
from warmline.v1.summarizer_pb2 import RefreshDailyRequest
from warmline_cli.main import warmline
from warmline_summarizer.daily.file import file_name

TEXTS = {
    "mira": {},
    "kai": {},
    "sales": {"tenants": ["ada"]},
    "board": {"tenants": ["ada"], "default": False},
}


class Office:
    """A gateway with two tenants, in which each daily text says its own name."""

    def __init__(self, gateway, keys):
        self.gateway, self.keys = gateway, keys

    def last_seen(self):
        return re.findall(r"News of (\w+)", self.gateway.provider.received[-1].raw.decode())

    async def ask(self, tenant, name="", turns=1):
        headers = {"x-warmline-daily": name}
        return await self.gateway.post(messages_body(turns), headers=headers, key=self.keys[tenant])

    async def seen_by(self, tenant, name="", turns=1):
        assert (await self.ask(tenant, name, turns)).status_code == 200
        await self.gateway.settle()
        return self.last_seen()


@pytest.fixture
async def office(start_gateway, tmp_path):
    for name in ("", *TEXTS):
        (tmp_path / file_name(name)).write_text(f"\ufeffNews of {name or 'all'}.\r\n", "utf-8")
    gateway = await start_gateway(upstreams=[{"api_key": "sk-ours"}], daily={"texts": TEXTS})
    return Office(gateway, {name: await gateway.runtime.gate.create_key(name) for name in ("ada", "bob")})


async def test_a_request_gets_the_text_that_it_names_or_its_tenants_or_the_shared_one(office):
    """All are turns of one warm conversation, which must not hold on to another name's text."""
    asked = [("ada", ""), ("ada", "MIRA"), ("ada", "kai"), ("ada", "board"), ("bob", "mira"), ("bob", "")]
    seen = [await office.seen_by(*each, turns=turn) for turn, each in enumerate(asked, 1)]

    assert seen == [["sales"], ["mira"], ["kai"], ["board"], ["mira"], ["all"]]


async def test_a_grpc_option_picks_a_text(office):
    call = CompleteRequest(body=json.dumps(messages_body()).encode(), options=Options(daily="kai"))
    await office.gateway.router.Complete(call, metadata=[("x-api-key", office.keys["bob"])])

    assert office.last_seen() == ["kai"]


async def test_another_tenants_text_is_as_unknown_as_one_that_does_not_exist(office):
    for name in ("sales", "board", "nobody", "../mira"):
        refusal = await office.ask("bob", name)
        assert refusal.status_code == 404 and f"no daily text has the name '{name}'" in refusal.text
    assert not office.gateway.provider.received


async def test_while_the_summarizer_is_down_no_text_crosses_a_tenant_or_a_name(office, monkeypatch):
    for each in (("bob", ""), ("bob", "mira"), ("ada", "board"), ("ada", "")):
        await office.seen_by(*each)

    async def fail(*_):
        raise Unavailable("it is down")

    monkeypatch.setattr(office.gateway.services["router"].peers.summarizer.service, "get_context", fail)
    expected = {
        ("ada", ""): ["sales"],
        ("ada", "board"): ["board"],
        ("ada", "mira"): ["mira"],
        ("bob", "board"): [],
        ("bob", "sales"): [],
        ("bob", "kai"): [],
        ("bob", ""): ["all"],
    }
    assert {each: await office.seen_by(*each) for each in expected} == expected


async def test_texts_share_the_schedule_and_fail_apart(start_summarizer, tmp_path, caplog):
    (news := tmp_path / "news.md").write_text("Rain.")
    texts = {"lost": {"files": [tmp_path / "missing.md"]}, "sales": {"files": [news], "tenants": ["ada"]}}
    stub = await start_summarizer(daily={"texts": texts})
    await stub.runtime.settle()
    (file := tmp_path / file_name("sales")).write_text("Typed by hand.")
    await stub.runtime.advance_to(START + 86_400)

    assert file.read_text() == "Today is Tuesday, 2026-09-22.\n\nRain.\n"
    assert not (tmp_path / file_name()).exists()
    assert "daily.texts.lost refresh failed" in caplog.text and "daily-history 2 --name sales" in caplog.text

    ada, bob = [[("x-api-key", await stub.runtime.gate.create_key(name))] for name in ("ada", "bob")]
    assert "Rain." in (await stub.RefreshDaily(RefreshDailyRequest(), metadata=ada)).text
    with pytest.raises(grpc.aio.AioRpcError, match="no daily text"):
        await stub.RefreshDaily(RefreshDailyRequest(name="sales"), metadata=bob)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ({"a": {"tenants": ["ada"]}, "b": {"tenants": ["ada"]}}, "default = false"),
        ({"a": {"tenants": []}}, "tenants"),
        ({"../a": {}}, "pattern"),
    ],
)
async def test_texts_that_would_reach_the_wrong_people_stop_start_up(start_summarizer, texts, cause):
    with pytest.raises((Misconfigured, ValidationError), match=cause):
        await start_summarizer(daily={"texts": texts})


@pytest.mark.parametrize(("name", "table"), [("", "daily"), ("mira", "daily.texts.mira")])
def test_a_refresh_says_how_to_see_the_hand_edit_that_it_replaced(monkeypatch, tmp_path, name, table):
    def run(*arguments):
        return CliRunner().invoke(warmline, [*arguments, f"--data-dir={tmp_path}"]).stdout

    monkeypatch.chdir(tmp_path)
    (tmp_path / "news.md").write_text("Rain.")
    (tmp_path / "warmline.toml").write_text(f'[{table}]\nfiles = ["news.md"]')
    assert "hand edit" not in run("refresh-daily")
    (tmp_path / file_name(name)).write_text("Typed by hand.")

    advice = re.search(r"`warmline (.*)`", run("refresh-daily", "--force"))[1].split()

    assert run(*advice) == "Typed by hand.\n"
    listed = run("daily-history", f"--name={name}").splitlines()
    assert [line.split("  ")[-1] for line in listed] == ["refresh", "hand edit", "refresh"]
