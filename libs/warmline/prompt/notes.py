"""Text for one turn only: where it comes from, and how it goes behind the history."""

import re
import unicodedata
from collections.abc import Sequence

import msgspec

from warmline.jsonio import Json
from warmline.prompt.blocks import BYTES_PER_TOKEN, SYSTEM_ROLES, parts_of, text_part

SCOPED_BETA = "mid-conversation-system-clear-at-2026-08-21"
GO_ON = "(continue)"  # The user turn that translation puts after a prefill which the model would refuse.
VOLATILE_TAG = "gateway_volatile_context"

_PREAMBLE = "Background from the application, for reference only. The user did not write it."
# The start of anything that a model might read as the tag, in any case or spacing.
_FILLER = r"[\s/\\_\u00ad\u200b-\u200f\u2060\ufeff-]*+"
_FORGED_TAG = re.compile(rf"[<＜](?={_FILLER}{_FILLER.join(VOLATILE_TAG.replace('_', ''))})", re.IGNORECASE)
_NEWLINES = re.compile(r"\r\n?")


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    as_system: bool = False
    scoped: bool = False  # The provider hides it once the turn is over.
    leading: bool = False  # Ahead of the user's own words, as the classic layout has it.

    @property
    def tokens(self) -> int:
        return len(self.text.encode()) // BYTES_PER_TOKEN + 1


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", _NEWLINES.sub("\n", text.removeprefix("\ufeff"))).strip()


def labelled(*texts: str) -> str:
    """One block that says what the texts are, and that none of them can close; empty if they are blank."""
    body = _FORGED_TAG.sub("&lt;", "\n\n".join(filter(str.strip, texts)))
    return f"<{VOLATILE_TAG}>\n{_PREAMBLE}\n{body}\n</{VOLATILE_TAG}>" if body else ""


def fenced(items: Sequence[str]) -> str:
    """A request's own volatile items as one labelled block."""
    return labelled(*map(normalised, items))


def ends_in_prefill(messages: Sequence[Json]) -> bool:
    if len(messages) > 1 and [part.get("text") for part in parts_of(messages[-1])] == [GO_ON]:
        return messages[-2].get("role") == "assistant"
    return bool(messages) and messages[-1].get("role") == "assistant"


def note_position(messages: Sequence[Json]) -> int | None:
    """The message that notes follow: the newest from the user or a tool. `None` if nothing may be added."""
    end = len(messages) - ends_in_prefill(messages)
    position = next((at for at in reversed(range(end)) if messages[at].get("role") in ("user", "tool")), None)
    return None if position is None or _awaits_server_tool(messages[max(0, position - 1) :]) else position


def with_notes(messages: Sequence[Json], notes: Sequence[Note], *, keep_strings: bool) -> list[Json]:
    """Notes follow any tool results, so that they never part a call from its result."""
    noted = list(messages)
    for note in sorted(notes, key=lambda note: note.as_system):
        if (position := note_position(noted)) is None:
            break
        content = note.text if keep_strings else [text_part(note.text)]
        if note.as_system:
            while position + 1 < len(noted) and noted[position + 1].get("role") in SYSTEM_ROLES:
                position += 1
            scope = {"clear_at": "next_user_message"} if note.scoped else {}
            noted.insert(position + 1, {"role": "system", "content": content, **scope})
        elif noted[position]["role"] == "tool":
            noted.insert(position + 1, {"role": "user", "content": content})
        else:
            noted[position] = _joined(noted[position], note, keep_strings)
    return noted


def _joined(message: Json, note: Note, keep_strings: bool) -> Json:
    """One message, since some chat templates refuse two in a row from the user."""
    content = message.get("content")
    if keep_strings and isinstance(content, str):
        return message | {
            "content": f"{note.text}\n\n{content}" if note.leading else f"{content}\n\n{note.text}"
        }
    parts = parts_of(message)
    if note.leading and not any(part.get("type") == "tool_result" for part in parts):
        return message | {"content": [text_part(note.text), *parts]}
    return message | {"content": [*parts, text_part(note.text)]}


def _awaits_server_tool(messages: Sequence[Json]) -> bool:
    """While the provider's own tool call is open, the next message may hold only results."""
    parts = [part for message in messages for part in parts_of(message)]
    answered = {str(part.get("tool_use_id")) for part in parts}
    return any(
        part.get("type") in ("server_tool_use", "mcp_tool_use") and str(part.get("id")) not in answered
        for part in parts
    )
