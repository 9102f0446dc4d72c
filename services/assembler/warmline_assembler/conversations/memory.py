"""Drafts of the records that one request concerns. Nothing changes until they are kept."""

import msgspec
from msgspec.structs import replace as copy

from warmline.storage.records import TenantRecords
from warmline_assembler.conversations.recognition import (
    History,
    Kinship,
    Match,
    find_conversations,
    find_habits,
    habits_anchors,
    prompt_identity,
)
from warmline_assembler.conversations.records import Conversation, Habits, id_of, id_of_all
from warmline_assembler.turn import Turn

_WHOLE_TENANT = "*"
_RETENTION_SECONDS = 30 * 86_400


class Stores(msgspec.Struct, frozen=True):
    conversations: TenantRecords[Conversation]
    habits: TenantRecords[Habits]


class Memory(msgspec.Struct, frozen=True):
    conversation: Conversation
    habits: Habits
    tenant: Habits

    def keep(self, stores: Stores, now: float) -> None:
        until = now + _RETENTION_SECONDS
        stores.conversations.put(self.conversation.key, self.conversation, until)
        stores.habits.put(self.habits.key, self.habits, until)
        stores.habits.put(_WHOLE_TENANT, self.tenant, until)

    def revise(self, stores: Stores) -> None:
        """For what is learned between requests, which changes no anchor and nothing of the tenant's."""
        stores.conversations.revise(self.conversation.key, self.conversation)
        stores.habits.revise(self.habits.key, self.habits)


class Past(msgspec.Struct, frozen=True):
    """How a request follows from the one before it."""

    history: History
    match: Match
    earlier: Conversation | None  # This conversation, as its previous request left it.
    is_retry: bool  # That request got no answer, and this is the same again.

    @property
    def is_next_turn(self) -> bool:
        return self.match.kinship == Kinship.NEXT_TURN


def recall(stores: Stores, turn: Turn) -> tuple[Memory, Past]:
    history = History.of(turn.prompt, id_of(turn.named_session) if turn.named_session else 0)
    match, habits = _closest(find_conversations(stores.conversations, history), history, turn, stores)
    earlier = match.earlier if match.kinship >= Kinship.EDIT else None

    key = f"{id_of(turn.tenant_pin, habits.key, history.client_id, id_of_all(history.ids)):016x}"
    if earlier is None:
        conversation = Conversation(
            key, turn.named_session or key, history.client_id, first_length=len(history.ids)
        )
        conversation.system, conversation.churn = habits.system, habits.churn
        conversation.served_by = habits.served_by
        conversation.entries = match.earlier.entries if match.earlier else ()
    else:
        conversation = copy(earlier)
        if match.kinship == Kinship.EDIT:
            conversation.key = key  # The other branch may go on too.
    conversation.habits = habits.key
    is_retry = match.kinship == Kinship.REPEAT and (conversation.failed or turn.request.retry)
    memory = Memory(conversation, copy(habits), _tenant_habits(stores))
    return memory, Past(history, match, earlier, is_retry)


def recall_by_key(stores: Stores, conversation_key: str) -> Memory | None:
    conversation = stores.conversations.get(conversation_key)
    if conversation is None or (habits := stores.habits.get(conversation.habits)) is None:
        return None
    return Memory(copy(conversation), copy(habits), _tenant_habits(stores))


def _closest(matches: list[Match], history: History, turn: Turn, stores: Stores) -> tuple[Match, Habits]:
    """The same words under another system prompt are another conversation, unless they carry one on."""
    best = matches[0] if matches else Match()
    its_habits = stores.habits.get(best.earlier.habits) if best.earlier else None
    if best.earlier and its_habits and best.earlier.system_id == history.system_id and turn.prompt.system:
        return best, its_habits
    habits = _habits_of(turn, stores)
    under_it = (each for each in matches if each.earlier and each.earlier.habits == habits.key)
    if (match := next(under_it, Match())).kinship >= Kinship.EDIT:
        return match, habits
    if best.kinship == Kinship.NEXT_TURN or (
        best.kinship >= Kinship.EDIT and best.earlier and best.earlier.turns > 1
    ):
        return best, its_habits or habits
    return match, habits


def _habits_of(turn: Turn, stores: Stores) -> Habits:
    identity = prompt_identity(turn.prompt)
    found = find_habits(stores.habits, identity, lambda: turn.lines)
    return found or Habits(f"{identity:016x}", habits_anchors(identity, turn.lines))


def _tenant_habits(stores: Stores) -> Habits:
    return copy(stores.habits.get(_WHOLE_TENANT) or Habits(_WHOLE_TENANT))
