"""One request, and everything about it that is settled before the planner looks at its past."""

from collections.abc import Mapping
from dataclasses import dataclass

from propcache.api import cached_property

from warmline.dialects.thinking import in_tool_round, signatures_in
from warmline.prompt.blocks import Prompt
from warmline.v1.assembler_pb2 import AssembleRequest
from warmline.v1.common_pb2 import Ttl
from warmline_assembler.layout.head import texts_of
from warmline_assembler.markers.costs import CachePrices
from warmline_assembler.markers.rules import Rules
from warmline_assembler.moving.units import SystemText


@dataclass(frozen=True)
class Turn:
    request: AssembleRequest
    generation: int
    headers: Mapping[str, str]
    prompt: Prompt  # The client's, less its tagged text.
    tagged: list[str]  # Volatile text from `system`.
    typed: list[str]  # Volatile text from the request's own field.
    named_session: str
    now: float
    rules: Rules
    prices: CachePrices
    tenant_pin: str
    classic: bool
    fixed_ttl: Ttl.ValueType  # Unspecified: choose by cost.
    may_rearrange: bool

    @cached_property
    def system(self) -> SystemText:
        return SystemText(texts_of(self.prompt.system))

    @cached_property
    def signatures(self) -> dict[int, str]:
        """Of the thinking that is bound to its prefix, by message."""
        return signatures_in(self.prompt.messages) if self.rules.profile.binds_thinking else {}

    @cached_property
    def in_tool_round(self) -> bool:
        return in_tool_round(self.prompt.messages)
