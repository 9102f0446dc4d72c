"""SIGHUP reloads upstreams, prices and limits."""

import asyncio
import signal

import pytest

from tests.gateway import Gateway, Process, environment_for
from tests.router.bodies import messages_body
from tests.support import MASTER_KEY, eventually
from warmline_cli.serving.reloading import SettingsFile
from warmline_cli.serving.servers import serving
from warmline_cli.simulator import SimulatedProvider, Stall

DEAR = '[prices."*"]\ninput = 0\noutput = 1e6\n'


def upstream(url):
    return f'[[upstreams]]\nname = "relay"\nurl = "{url}"\n'


async def test_every_worker_reloads_and_no_stream_is_dropped(tmp_path, cleanup):
    old, new, file = SimulatedProvider(), SimulatedProvider(), tmp_path / "warmline.toml"
    old_url, new_url = [await cleanup.enter_async_context(each.serving()) for each in (old, new)]
    file.write_text(upstream(old_url))
    process = Process("serve", environment_for({"data_dir": tmp_path, "workers": 2}), tmp_path)
    cleanup.callback(process.kill)
    await process.start()
    gateway = Gateway(process.url, process.grpc_address, old, cleanup)
    old.script(stall := Stall(after_chunks=2))
    stream = asyncio.create_task(gateway.post(messages_body(stream=True)))
    await eventually(stall.reached.is_set)

    file.write_text('ttl = "5m"\ndaily_cap_usd = 1\n' + upstream(new_url) + DEAR)
    process.signal(signal.SIGHUP)
    await eventually(lambda: process.log().count("need a restart: ttl\n") == 2, 60)
    assert process.log().count("Changed: upstreams, daily_cap_usd, prices\n") == 2
    assert [(await gateway.post(messages_body())).status_code for _ in range(2)] == [200, 402]
    stall.release()
    assert "message_stop" in (await stream).text and len(old.received) == len(new.received) == 1
    assert await process.stop() == 0


@pytest.fixture
async def serve(tmp_path, start_runtime, cleanup, monkeypatch):
    """Starts a role from `./warmline.toml`. Returns it, and a function that changes the file and reloads."""
    monkeypatch.chdir(tmp_path)
    path, provider = tmp_path / "warmline.toml", SimulatedProvider()

    async def serve(role="serve", more=""):
        path.write_text(more + upstream(await cleanup.enter_async_context(provider.serving())))
        flags = {
            "config": None,
            "data_dir": tmp_path,
            "master_key": MASTER_KEY,
            "http_port": 0,
            "grpc_port": 0,
        }
        file = SettingsFile(flags)
        runtime = await start_runtime(**file.settings.model_dump())
        running = await cleanup.enter_async_context(serving(runtime, role))
        gateway = Gateway(running.url, running.grpc_address, provider, cleanup)
        gateway.runtime = runtime

        def reload(change):
            text = change(path.read_text())
            path.unlink() if text is None else path.write_text(text)
            file.reload(runtime)

        return gateway, reload

    return serve


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text + "[prices", "cannot read warmline.toml"),
        (lambda text: None, "cannot read warmline.toml"),
        (lambda text: text + "colour = 1", "upstreams.0.colour: there is no such setting"),
        (lambda text: "daily_cap_usd = 0\n" + text + 'api_key_env = "NOT_SET"', "api_key_env"),
        (lambda text: "daily_cap_usd = 0\n" + text.replace('name = "relay"', ""), "summaries.upstream"),
    ],
)
async def test_a_bad_file_changes_nothing_and_says_why(serve, caplog, change, cause):
    gateway, reload = await serve(more='[summaries]\nupstream = "relay"\nmodel = "claude-haiku-4-5"\n')
    reload(change)
    assert "the old ones stay" in caplog.text and cause in caplog.text
    assert (await gateway.post(messages_body(), "/to/relay/v1/messages")).status_code == 200


async def test_limits_change_at_once_and_other_settings_wait(serve, caplog):
    gateway, reload = await serve()
    router = '[router]\nheld_megabytes = 1\nlimits."*".requests_per_minute = 1\n'
    reload(lambda text: "require_keys = true\n" + text + router)
    assert "need a restart: require_keys, router.held_megabytes" in caplog.text
    assert [(await gateway.post(messages_body())).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("role", ["router", "assembler", "summarizer", "stats", "answers"])
async def test_every_service_follows_the_prices(serve, role):
    service, reload = await serve(role)
    reload(lambda text: text + DEAR)
    assert service.runtime.prices.rates("any", "relay", 0).output == 1e6
