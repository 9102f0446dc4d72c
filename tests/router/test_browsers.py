"""Web pages cannot spend a configured key; desktop apps and the stats page still work."""

from tests.router.bodies import messages_body

CONFIGURED = [{"api_key": "sk-configured"}]


async def test_web_pages_are_refused_and_apps_are_not(start_gateway):
    gateway = await start_gateway(upstreams=CONFIGURED)
    pages = [
        {"origin": "https://page.test", "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://localhost:3000"},
        {"origin": "https://tauri.localhost.page.test"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"},
        {"host": "rebound.test:8787", "origin": "http://rebound.test:8787"},
    ]
    for headers in pages:
        assert (await gateway.post(messages_body(), headers=headers, key=None)).status_code == 403, headers
    assert not gateway.provider.received
    apps = [
        {"origin": "app://obsidian.md"},
        {"origin": "file://"},
        {"origin": "http://tauri.localhost"},
        {"sec-fetch-site": "cross-site", "sec-fetch-mode": "cors"},
        {"host": "host.docker.internal:8787"},
    ]
    for headers in apps:
        assert (await gateway.post(messages_body(), headers=headers, key=None)).status_code == 200, headers


async def test_an_allowed_origin_gets_cors(start_gateway):
    gateway = await start_gateway(router={"allowed_origins": ["https://Chat.test/"]})
    origin = {"origin": "https://chat.test"}
    asked = await gateway.http.options(
        "/v1/messages", headers=origin | {"access-control-request-headers": "x-api-key"}
    )
    assert asked.headers["access-control-allow-headers"] == "x-api-key"
    for response in (asked, await gateway.post(messages_body(), headers=origin)):
        assert response.headers["access-control-allow-origin"] == "https://chat.test"


async def test_a_browser_logs_in_to_the_stats_page_with_a_key_that_then_cannot_spend(start_gateway):
    gateway = await start_gateway(upstreams=CONFIGURED, require_keys=True)
    login = ("anyone", await gateway.runtime.gate.create_key("ada"))
    for path in ("/cache-stats", "/cache-stats.json", "/metrics"):
        assert (await gateway.http.get(path)).headers["www-authenticate"].startswith("Basic")
        assert (await gateway.http.get(path, auth=login)).status_code == 200
    assert (await gateway.http.post("/v1/messages", json=messages_body(), auth=login)).status_code == 401
    assert (await gateway.http.get("/healthz")).status_code == 200
