"""What a model's tokens cost: genai-prices' bundled list, under the configured overrides."""

from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from warmline.models.profiles import profile_for
from warmline.settings.stats import PriceOverride
from warmline.v1.common_pb2 import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

_QUARTER_HOUR = 900  # Some prices change with the date or the time of day.
_TIER_STEP = 1000  # Long-context tiers start at whole thousands of tokens.


class Rates(msgspec.Struct, frozen=True):
    """Dollars per million tokens."""

    input: float
    output: float
    read: float
    write_5m: float
    write_1h: float

    def cost(self, usage: Usage) -> float:
        return (
            usage.plain_tokens * self.input
            + usage.read_tokens * self.read
            + usage.write_5m_tokens * self.write_5m
            + usage.write_1h_tokens * self.write_1h
            + usage.output_tokens * self.output
        ) / 1e6

    def uncached_cost(self, usage: Usage) -> float:
        return (prompt_tokens(usage) * self.input + usage.output_tokens * self.output) / 1e6


def written_tokens(usage: Usage) -> int:
    return usage.write_5m_tokens + usage.write_1h_tokens


def prompt_tokens(usage: Usage) -> int:
    return usage.plain_tokens + usage.read_tokens + written_tokens(usage)


class PriceList:
    def __init__(self, overrides: dict[str, PriceOverride]) -> None:
        self._overrides = overrides

    def rates(self, model: str, upstream: str, at: float, tokens: int = 0) -> Rates | None:
        """The prices for a prompt of `tokens`, or `None` if they are unknown."""
        if override := self.override(model, upstream):
            return _completed(model, **override.model_dump())
        return _listed_rates(model, int(at // _QUARTER_HOUR), -(-tokens // _TIER_STEP))

    def rates_or_typical(self, model: str, upstream: str, at: float) -> Rates:
        """For decisions and budgets, which need a figure. Never for reports."""
        rates = self.rates(model, upstream, at)
        return rates if rates and rates.input else _completed(model, input=3.0, output=15.0, read=0.3)

    def override(self, model: str, upstream: str) -> PriceOverride | None:
        for name in (f"{upstream}:{model}", model):
            for pattern, override in self._overrides.items():
                if fnmatchcase(name.lower(), pattern.lower()):
                    return override
        return None


def context_window(model: str) -> int:
    listed = _listing(model)
    return (listed and listed.context_window) or profile_for(model).context_window


def _completed(
    model: str,
    input: float,
    output: float,
    read: float | None = None,
    write_5m: float | None = None,
    write_1h: float | None = None,
) -> Rates:
    charged = profile_for(model).charges_writes
    if write_5m is None:
        write_5m = input * 1.25 if charged else input
    if write_1h is None:
        write_1h = input * 2 if charged else input
    return Rates(input, output, input / 10 if read is None else read, write_5m, write_1h)


@lru_cache(maxsize=1024)
def _listing(model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot  # Slow to import, and not needed to start.

    for name, provider in ((model, None), (model, "openrouter"), (model.rpartition("/")[2], None)):
        try:
            return get_snapshot().find_provider_model(name, None, provider, None)[1]
        except LookupError:
            continue
    return None


@lru_cache(maxsize=4096)
def _listed_rates(model: str, quarter_hour: int, tier_steps: int) -> Rates | None:
    if (listed := _listing(model)) is None:
        return None
    prices = listed.get_prices(datetime.fromtimestamp(quarter_hour * _QUARTER_HOUR, UTC))

    def rate(name: str) -> float | None:
        price: Any = getattr(prices, f"{name}_mtok")
        if hasattr(price, "tiers"):
            passed = [tier.price for tier in price.tiers if tier_steps * _TIER_STEP > tier.start]
            price = passed[-1] if passed else price.base
        return None if price is None else float(price)

    if (plain := rate("input")) is None:
        return None
    read = rate("cache_read")
    return _completed(
        model,
        plain,
        rate("output") or 0,
        plain if read is None else read,
        rate("cache_write"),
        rate("cache_write_1h"),
    )
