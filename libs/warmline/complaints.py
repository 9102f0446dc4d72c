"""Keeps a lasting fault from filling the log."""

from cachetools import TTLCache

_QUIET_SECONDS = 600


class Complaints:
    def __init__(self) -> None:
        self._made: TTLCache[str, bool] = TTLCache(256, _QUIET_SECONDS)

    def is_due(self, fault: str) -> bool:
        """True for a fault's first time, and again every ten minutes while it lasts."""
        if is_due := fault not in self._made:
            self._made[fault] = True
        return is_due
