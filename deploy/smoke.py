"""Runs inside the image: `warmline serve` must turn a repeated request into a cache hit, without root."""

import os
import re
import subprocess

import httpx

from warmline_cli.simulator import SimulatedProvider

BODY = {
    "model": "claude-sonnet-4-6",
    "max_tokens": 20,
    "system": "Answer briefly. " * 2000,
    "messages": [{"role": "user", "content": "Hello."}],
}
# Loopback, because buildah shares the machine's network. Keys are required as they would be off it.
SERVE = ["warmline", "serve", "--host=127.0.0.1", "--http-port=0", "--grpc-port=0", "--ttl=5m"]
os.environ["WARMLINE_REQUIRE_KEYS"] = "true"

assert os.getuid() != 0 and os.getgid() != 0, "the image runs as root"
assert not os.access("/opt/warmline/bin/warmline", os.W_OK), "the gateway can change its own code"
key = subprocess.check_output(["warmline", "keys", "create"], text=True, stderr=subprocess.DEVNULL).strip()

with (
    SimulatedProvider().serving_in_thread() as upstream,
    subprocess.Popen([*SERVE, "--upstream", upstream], stderr=subprocess.PIPE, text=True) as gateway,
):
    try:
        url = next(found[1] for line in gateway.stderr if (found := re.search(r"listening on (\S+),", line)))
        assert httpx.post(f"{url}/v1/messages", json=BODY).status_code == 401
        headers = {"x-warmline-key": key, "x-api-key": "sk-simulated"}
        for _ in range(3):
            reply = httpx.post(f"{url}/v1/messages", json=BODY, headers=headers).raise_for_status()
        httpx.get(f"{url}/cache-stats", headers=headers).raise_for_status()
    finally:
        gateway.terminate()
        log = gateway.communicate()[1]

read = reply.json()["usage"]["cache_read_input_tokens"]
assert read > 0 and gateway.returncode == 0, log
print(f"As user {os.getuid()}, the gateway read {read} tokens from the simulated provider's cache.")
