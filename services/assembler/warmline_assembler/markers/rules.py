"""What one model on one host allows, and at what price."""

from functools import lru_cache
from typing import Literal

import msgspec

from warmline.models.prices import Rates
from warmline.models.profiles import ModelProfile, profile_for
from warmline.v1.common_pb2 import (
    DIALECT_CHAT,
    MODE_ANTHROPIC_BP,
    MODE_OAI_PASSTHROUGH,
    TTL_1H,
    TTL_5M,
    Mode,
    Route,
    Ttl,
)
from warmline_assembler.markers.costs import CachePrices, Offer

MarkerField = Literal["cache_control", "prompt_cache_breakpoint", ""]


class Rules(msgspec.Struct, frozen=True):
    mode: Mode.ValueType
    profile: ModelProfile
    marker_field: MarkerField  # Empty where the provider caches by itself.
    lookback: int  # How many blocks before a marker are searched for an entry.
    system_notes: bool  # A system message in mid-conversation is followed.
    scoped_notes: bool  # Such a message can be made to vanish after its turn.

    @property
    def keeps_strings(self) -> bool:
        return self.mode == MODE_OAI_PASSTHROUGH

    def lifetime(self, ttl: Ttl.ValueType) -> int:
        return self.profile.longest_lifetime if ttl == TTL_1H else self.profile.shortest_lifetime


def rules_for(route: Route, model: str) -> Rules:
    is_chat = route.dialect == DIALECT_CHAT
    mode = route.mode or (MODE_OAI_PASSTHROUGH if is_chat else MODE_ANTHROPIC_BP)
    return _rules(mode, is_chat, route.known_model or model, route.system_messages, route.openai_cache_fields)


@lru_cache(maxsize=1024)
def _rules(
    mode: Mode.ValueType, is_chat: bool, model: str, system_messages: bool, openai_fields: bool
) -> Rules:
    profile = profile_for(model)
    marker_field: MarkerField
    if mode == MODE_OAI_PASSTHROUGH:
        charged = openai_fields and profile.charges_writes and not profile.takes_markers
        marker_field = "prompt_cache_breakpoint" if charged else ""
    else:
        if profile.family == "other":
            profile = profile_for("claude")  # Relays rename models, and a needless marker costs nothing.
        marker_field = "cache_control" if mode == MODE_ANTHROPIC_BP or profile.charges_writes else ""
    system_notes = system_messages and profile.system_messages
    scoped_notes = system_notes and profile.binds_thinking and not is_chat
    return Rules(mode, profile, marker_field, 19 if profile.takes_markers else 0, system_notes, scoped_notes)


@lru_cache(maxsize=1024)
def prices_for(rules: Rules, rates: Rates, longest: Ttl.ValueType, keep_warm: bool) -> CachePrices:
    writes = {TTL_1H: rates.write_1h, TTL_5M: rates.write_5m}
    if rules.lifetime(TTL_1H) == rules.lifetime(TTL_5M):
        del writes[TTL_1H]
    offers = {
        ttl: Offer(price / rates.input, rules.lifetime(ttl))
        for ttl, price in writes.items()
        if ttl <= longest
    }
    return CachePrices(rates.read / rates.input, offers, may_ping=keep_warm and bool(rules.marker_field))
