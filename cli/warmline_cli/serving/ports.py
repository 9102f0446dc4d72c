"""Opens ports, and says which flag to change when one is taken."""

import socket

from warmline.errors import Misconfigured

BACKLOG = 4096


def listen(host: str, port: int, setting: str, *, shared: bool = False) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=BACKLOG, reuse_port=shared)
    except OSError as error:
        reason, flag = str(error.strerror).partition(" (while")[0], setting.replace("_", "-")
        raise Misconfigured(
            f"{setting}: cannot listen on {host}:{port} ({reason}); choose another with --{flag} or --host"
        ) from None


def free_port(host: str, port: int, setting: str) -> int:
    """`port` if nothing holds it, and any free one for 0."""
    with listen(host, port, setting) as probe:
        return int(probe.getsockname()[1])
