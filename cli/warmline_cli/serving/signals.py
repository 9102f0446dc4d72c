"""What signals mean to a process that serves."""

import asyncio
import signal

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ignore_hang_ups() -> None:
    """A terminal that closes must not cut open requests. Forked workers inherit this."""
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: None)


def stop_event(*, second_kills: bool) -> asyncio.Event:
    """Set by the first stop signal."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL if second_kills else signal.SIG_IGN)
        loop.call_soon_threadsafe(stopping.set)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    return stopping
