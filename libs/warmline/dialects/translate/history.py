"""Chat's `messages` as Messages' `system` and `messages`.

A message's translation depends only on what came before it, so a longer history keeps the same prefix.
The exceptions are forced by Messages: tool results directly follow their calls, and a system message
keeps its role only while no user message comes next.
"""

import re
from collections import Counter, deque
from hashlib import sha256

from warmline.dialects.shapes import as_text, optional
from warmline.dialects.translate.assistant import LEGACY_CALL_ID, assistant_blocks
from warmline.dialects.translate.content import content_blocks, mark_last, text_block, tool_result
from warmline.errors import InvalidRequest
from warmline.jsonio import Json
from warmline.prompt.notes import with_system_label

_EMPTY_TURN = "(empty)"  # Messages refuses an empty user turn, and without one the model would not answer.
_NO_RESULT = "(no result)"  # It also refuses a call without a result.
_ONLY_ATTACHMENTS = "(what is attached next)"
_NOT_IN_CALL_ID = re.compile(r"[^a-zA-Z0-9_-]")


def translate_history(messages: list[Json], *, system_messages: bool) -> tuple[list[Json], list[Json]]:
    history = _History()
    turns = history.turns
    for position, message in enumerate(messages):
        if type(message) is not dict:
            raise InvalidRequest(f"messages[{position}] must be an object")
        role, content = message.get("role"), message.get("content")
        is_bare_text = len(message) == 2 and type(content) is str and content and not content.isspace()
        if is_bare_text and (role == "user" or role == "assistant"):  # Most of any long chat.
            turns.append({"role": role, "content": [{"type": "text", "text": content}]})
            continue
        try:
            history.add(message)
        except InvalidRequest as error:
            raise InvalidRequest(f"messages[{position}]: {error}") from None
    history.close_calls()
    if history.has_later_system:
        _settle_system_turns(turns, system_messages)
    if not turns:
        history.add({"role": "user"})
    return history.system, turns


class _History:
    def __init__(self) -> None:
        self.system: list[Json] = []
        self.turns: list[Json] = []
        self.has_later_system = False
        self._ids: Counter[str] = Counter()  # How often each call id has been wanted.
        self._open_calls: dict[str, deque[str]] = {}  # The ids that we sent, by the client's id.
        self._results: list[Json] = []  # The content of the turn that follows the open calls.

    def add(self, message: Json) -> None:
        match message.get("role"):
            case "system" | "developer":
                self._add_system(_spoken_blocks(message))
            case "user":
                self._add_user(_spoken_blocks(message))
            case "assistant":
                self._add_assistant(message)
            case "tool":
                self._add_result(tool_result(message, optional(message, "tool_call_id", str) or ""))
            case "function":
                self._add_function_result(message)
            case _:
                raise InvalidRequest("`role` must be system, developer, user, assistant, tool or function")

    def close_calls(self) -> None:
        self._results += [
            {"type": "tool_result", "tool_use_id": call_id, "content": _NO_RESULT}
            for unanswered in self._open_calls.values()
            for call_id in unanswered
        ]
        self._open_calls = {}

    def _add_system(self, blocks: list[Json]) -> None:
        if not self.turns and _is_text(blocks):
            self.system += blocks
        elif blocks:
            self.turns.append(
                {"role": "system", "content": blocks} if _is_text(blocks) else _labelled(blocks)
            )
            self.has_later_system = True

    def _add_user(self, blocks: list[Json]) -> None:
        for block in blocks:  # Some clients put Messages blocks in a Chat request.
            if block["type"] == "tool_result":
                self._add_result(block)
        blocks = [block for block in blocks if block["type"] != "tool_result"]
        if blocks or not self.turns or self.turns[-1]["role"] == "assistant":
            self.turns.append({"role": "user", "content": blocks or [text_block(_EMPTY_TURN)]})

    def _add_assistant(self, message: Json) -> None:
        blocks = assistant_blocks(message)
        mark_last(blocks, message.get("cache_control"))
        if blocks:
            self.turns.append({"role": "assistant", "content": blocks})
        if calls := [block for block in blocks if block["type"] == "tool_use"]:
            self.close_calls()
            self._results = []
            self.turns.append({"role": "user", "content": self._results})
            for call in calls:
                given = as_text(call.get("id"))
                call["id"] = self._new_id(given)
                self._open_calls.setdefault(given, deque()).append(call["id"])

    def _new_id(self, given: str) -> str:
        """Other vendors repeat ids, and use characters that Messages refuses."""
        call_id = given
        if not given or _NOT_IN_CALL_ID.search(given):
            call_id = f"{_NOT_IN_CALL_ID.sub('_', given[:40])}_{sha256(given.encode()).hexdigest()[:12]}"
        self._ids[call_id] += 1
        while self._ids[call_id] > 1:
            call_id = f"{call_id}_{self._ids[call_id]}"
            self._ids[call_id] += 1
        return call_id

    def _add_result(self, result: Json) -> None:
        # Sent as user text, a stray result would gain the user's authority.
        if not (unanswered := self._open_calls.get(as_text(result.get("tool_use_id")))):
            raise InvalidRequest("`tool_call_id` answers no open call of the assistant message before it")
        self._results.append(result | {"tool_use_id": unanswered.popleft()})

    def _add_function_result(self, message: Json) -> None:
        """Chat takes one without its call, and clients leave that out. The result's name implies it."""
        if not self._open_calls.get(LEGACY_CALL_ID):
            self._add_assistant({"function_call": {"name": message.get("name")}})
        self._add_result(tool_result(message, LEGACY_CALL_ID))


def _spoken_blocks(message: Json) -> list[Json]:
    """Messages has no `name` field, so the speaker's name leads the text."""
    blocks = content_blocks(message)
    mark_last(blocks, message.get("cache_control"))
    if (name := optional(message, "name", str)) and blocks:
        if blocks[0]["type"] == "text":
            blocks[0]["text"] = f"{name}: {blocks[0]['text']}"
        else:
            blocks.insert(0, text_block(f"{name}:"))
    return blocks


def _is_text(blocks: list[Json]) -> bool:
    return all(block["type"] == "text" for block in blocks)


def _labelled(blocks: list[Json]) -> Json:
    """A system message as a user's turn that says whose it is."""
    if all(block["type"] != "text" for block in blocks):
        blocks = [text_block(_ONLY_ATTACHMENTS), *blocks]
    for block in blocks:
        if block["type"] == "text":
            block["text"] = with_system_label(block["text"])
    return {"role": "user", "content": blocks}


def _settle_system_turns(turns: list[Json], supported: bool) -> None:
    """A run of system turns must lie between a user turn and the reply. Any other is labelled instead."""
    before = None
    run: list[Json] = []
    for turn in (*turns, {"role": "assistant"}):
        if turn["role"] == "system":
            run.append(turn)
            continue
        if not (supported and before == "user" and turn["role"] == "assistant"):
            for system_turn in run:
                system_turn |= _labelled(system_turn["content"])
        before, run = turn["role"], []
