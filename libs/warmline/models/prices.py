"""What a model's tokens cost: genai-prices' bundled list, under the configured overrides."""

from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec.structs import astuple, replace

from warmline.models.profiles import profile_for
from warmline.settings.stats import PriceOverride
from warmline.v1.common_pb2 import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo

LOWEST_RATIO, HIGHEST_RATIO = 0.6, 3.0  # Of a provider's tokens to our estimate.
_QUARTER_HOUR = 900  # Some prices change with the date or the time of day.
# A count in `Usage`, its price in the list, and the rate of text that it exceeds.
_MEDIA = (
    ("plain_audio_tokens", "input_audio_mtok", "input"),
    ("read_audio_tokens", "cache_audio_read_mtok", "read"),
    ("output_audio_tokens", "output_audio_mtok", "output"),
    ("output_image_tokens", "output_image_mtok", "output"),
)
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


class Quote(msgspec.Struct, frozen=True):
    """What one call's usage is billed at."""

    rates: Rates
    extras: float = 0  # Dollars for searches, sound and pictures, and for other models' tokens.
    is_estimate: bool = False  # The list lacks a price that the call needs.
    knows_reads: bool = True  # If not, reads stand at the plain price, and their saving is unknown.


class _Listed(NamedTuple):
    rates: Rates | None = None
    has_read_price: bool = False
    per_search: float | None = None
    media_premiums: tuple[tuple[str, float], ...] = ()  # Over the price of text, for a token of each kind.
    is_regional: bool = False  # Bedrock's regional names are listed with their premium.


class _Terms(NamedTuple):
    """The keys by which the list tells a model's prices apart."""

    service_tier: str = ""
    speed: str = ""
    processing: str = ""


def written_tokens(usage: Usage) -> int:
    return usage.write_5m_tokens + usage.write_1h_tokens


def prompt_tokens(usage: Usage) -> int:
    return usage.plain_tokens + usage.read_tokens + written_tokens(usage)


def context_tokens(usage: Usage) -> int:
    """The size of the prompt that the model read at once; zero if it is unknown."""
    return usage.context_tokens if usage.summed else prompt_tokens(usage)


class PriceList:
    def __init__(self, overrides: dict[str, PriceOverride]) -> None:
        self._overrides = overrides

    def rates(self, model: str, upstream: str, at: float, tokens: int = 0) -> Rates | None:
        """The prices for a prompt of `tokens`, or `None` if they are unknown."""
        if override := self.override(model, upstream):
            return _completed(model, **override.model_dump())
        return _listed(model, at, tokens, _Terms()).rates

    def quote(self, usage: Usage, model: str, upstream: str, at: float) -> Quote | None:
        """`None` if the prices of a model that took part are unknown."""
        model, tokens = usage.served_model or model, context_tokens(usage) or prompt_tokens(usage)
        terms = _Terms(usage.service_tier, usage.speed, "batch" * (usage.service_tier == "batch"))
        standard, served = _listed(model, at, tokens, _Terms()), _listed(model, at, tokens, terms)
        rates, has_read_price = served.rates, served.has_read_price
        if override := self.override(model, upstream):
            rates, has_read_price = _completed(model, **override.model_dump()), True
            if served.rates and standard.rates and standard.rates.input:  # It states the standard prices.
                rates = _scaled(rates, served.rates.input / standard.rates.input)
        if rates is None:
            return None
        profile = profile_for(model)
        if usage.region and (override or not served.is_regional):
            rates = _scaled(rates, profile.regional_premium)
        guesses_reads = bool(usage.read_tokens) and not has_read_price
        lacks_terms = any(terms) and served == standard
        media = sum(getattr(usage, count) * premium for count, premium in served.media_premiums)
        quote = Quote(
            rates,
            extras=usage.web_searches * (served.per_search or 0) + (0 if override else media),
            is_estimate=guesses_reads
            or lacks_terms
            or (usage.web_searches > 0 and served.per_search is None),
            knows_reads=not guesses_reads or profile.read_share is not None,
        )
        for other in usage.other_models:
            if (theirs := self.quote(other, model, upstream, at)) is None:
                return None
            extras = quote.extras + theirs.rates.cost(other)
            quote = replace(quote, extras=extras, is_estimate=quote.is_estimate or theirs.is_estimate)
        return quote

    def cost(self, usage: Usage, model: str, upstream: str, at: float) -> float:
        """For budgets, which need a figure: a model without a price stands at that of the one asked for."""
        if usage.HasField("cost_usd"):
            return usage.cost_usd
        if quote := self.quote(usage, model, upstream, at):
            return quote.rates.cost(usage) + quote.extras
        return sum(map(self.rates_or_typical(model, upstream, at).cost, (usage, *usage.other_models)))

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


def _scaled(rates: Rates, factor: float) -> Rates:
    return Rates(*(rate * factor for rate in astuple(rates)))


@lru_cache(maxsize=1024)
def _listing(model: str) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot  # Slow to import, and not needed to start.

    for name, provider in (
        (model, None),
        (model, "openrouter"),
        (model, "aws"),
        (model.rpartition("/")[2], None),
    ):
        try:
            return get_snapshot().find_provider_model(name, None, provider, None)[1]
        except LookupError:
            continue
    return None


def _listed(model: str, at: float, tokens: int, terms: _Terms) -> _Listed:
    return _look_up(model, int(at // _QUARTER_HOUR), -(-tokens // _TIER_STEP), terms)


@lru_cache(maxsize=4096)
def _look_up(model: str, quarter_hour: int, tier_steps: int, terms: _Terms) -> _Listed:
    if (listed := _listing(model)) is None:
        return _Listed()
    prices = listed.get_prices(datetime.fromtimestamp(quarter_hour * _QUARTER_HOUR, UTC), terms._asdict())

    def price_of(name: str) -> float | None:
        price: Any = getattr(prices, name)
        if hasattr(price, "tiers"):
            passed = [tier.price for tier in price.tiers if tier_steps * _TIER_STEP > tier.start]
            price = passed[-1] if passed else price.base
        return None if price is None else float(price)

    plain, output, read = price_of("input_mtok"), price_of("output_mtok"), price_of("cache_read_mtok")
    if plain is None or output is None:
        return _Listed()
    rates = _completed(
        model,
        plain,
        output,
        plain * (profile_for(model).read_share or 1) if read is None else read,
        price_of("cache_write_mtok"),
        price_of("cache_write_1h_mtok"),
    )
    searches = price_of("web_searches_kcount")
    per_search = None if searches is None else searches / 1000
    premiums = tuple(
        (count, (price - getattr(rates, as_text)) / 1e6)
        for count, name, as_text in _MEDIA
        if (price := price_of(name))
    )
    return _Listed(rates, read is not None, per_search, premiums, listed.id.startswith("regional."))


def believable(token_ratio: float) -> float:
    """No tokenizer is further than this from our estimate, so such usage says nothing about the prompt."""
    return token_ratio if LOWEST_RATIO <= token_ratio <= HIGHEST_RATIO else 1.0
