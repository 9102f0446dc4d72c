"""What signals mean to a process that serves."""

import asyncio
import signal
import sys
from collections.abc import Callable

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def hold_hang_ups() -> None:
    """SIGHUP then waits for `on_hang_up`, and never ends the process. Forked workers inherit this."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])


def on_hang_up(act: Callable[[], object]) -> None:
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: act())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])


def stop_event(*, second_kills: bool) -> asyncio.Event:
    """Set by the first stop signal."""
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL if second_kills else signal.SIG_IGN)
        loop.call_soon_threadsafe(stopping.set)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    return stopping
