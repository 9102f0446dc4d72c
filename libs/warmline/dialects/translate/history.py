"""Chat's `messages` as Messages' `system` and `messages`.

A message's translation depends only on what came before it, so a longer history keeps the same prefix.
The exceptions are forced by Messages: tool results directly follow their calls, and a system message
keeps its role only while no user message comes next.
"""

from warmline.dialects.shapes import optional
from warmline.dialects.translate.content import (
    assistant_blocks,
    content_blocks,
    mark_last,
    text_block,
    tool_result,
)
from warmline.errors import InvalidRequest
from warmline.jsonio import Json

_EMPTY_TURN = "(empty)"  # Messages refuses an empty user turn, and without one the model would not answer.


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
    if history.has_later_system:
        _settle_system_turns(turns, system_messages)
    if not turns:
        history.add({"role": "user"})
    _trim_prefill(turns[-1])
    return history.system, turns


class _History:
    def __init__(self) -> None:
        self.system: list[Json] = []
        self.turns: list[Json] = []
        self.has_later_system = False
        self._open_calls: set[str] = set()
        self._results_at = 0  # Where the results of the open calls belong.
        self._results: list[Json] = []

    def add(self, message: Json) -> None:
        match message.get("role"):
            case "system" | "developer":
                self._add_system(_spoken_blocks(message))
            case "user":
                self._add_user(_spoken_blocks(message))
            case "assistant":
                self._add_assistant(message)
            case "tool":
                self._add_result(tool_result(message))
            case _:
                raise InvalidRequest("`role` must be system, developer, user, assistant or tool")

    def _add_system(self, blocks: list[Json]) -> None:
        if not self.turns and _is_text(blocks):
            self.system += blocks
        elif blocks:
            self.turns.append({"role": "system" if _is_text(blocks) else "user", "content": blocks})
            self.has_later_system = True

    def _add_user(self, blocks: list[Json]) -> None:
        if blocks or not self.turns or self.turns[-1]["role"] == "assistant":
            self.turns.append({"role": "user", "content": blocks or [text_block(_EMPTY_TURN)]})

    def _add_assistant(self, message: Json) -> None:
        blocks = assistant_blocks(message)
        mark_last(blocks, message.get("cache_control"))
        if blocks:
            self.turns.append({"role": "assistant", "content": blocks})
            self._open_calls = {str(block.get("id")) for block in blocks if block["type"] == "tool_use"}
            self._results_at, self._results = len(self.turns), []

    def _add_result(self, result: Json) -> None:
        if result["tool_use_id"] not in self._open_calls:
            raise InvalidRequest("`tool_call_id` answers no call of the assistant message before it")
        if not self._results:
            self.turns.insert(self._results_at, {"role": "user", "content": self._results})
        self._results.append(result)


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


def _settle_system_turns(turns: list[Json], supported: bool) -> None:
    """A run of system turns must lie between a user turn and the reply. Any other becomes user text."""
    before = None
    run: list[Json] = []
    for turn in (*turns, {"role": "assistant"}):
        if turn["role"] == "system":
            run.append(turn)
            continue
        if not (supported and before == "user" and turn["role"] == "assistant"):
            for system_turn in run:
                system_turn["role"] = "user"
        before, run = turn["role"], []


def _trim_prefill(turn: Json) -> None:
    """Messages refuses a final assistant turn that ends in white space."""
    block = turn["content"][-1]
    if turn["role"] == "assistant" and block["type"] == "text":
        block["text"] = block["text"].rstrip()
