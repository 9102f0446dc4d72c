"""Reads a Chat or Responses request into a prompt, and finds where OpenAI's cache entries end."""

from dataclasses import dataclass

from warmline.errors import InvalidRequest
from warmline.jsonio import Json, dumps
from warmline_cli.simulator.claude_prompt import blocks_of
from warmline_cli.simulator.prompt import HALF_HOUR, Prefix, Prompt, media

SYSTEM_ROLES = ("system", "developer")
MEDIA_PARTS = ("image_url", "input_image", "input_audio", "file", "input_file")
MARKER_FIELDS = ("prompt_cache_breakpoint", "cache_control")
SETTINGS = ("response_format", "text", "reasoning", "reasoning_effort")
MAX_WRITES, MAX_BREAKPOINTS_TRIED, MAX_ENDS_TRIED = 4, 50, 20


@dataclass(frozen=True, slots=True)
class OpenAIPrompt:
    prompt: Prompt
    ends: list[tuple[str, Prefix]]  # Each message's role, and where it ends.
    implicit: bool

    def breakpoints(self) -> tuple[list[Prefix], list[Prefix]]:
        """The prefixes that are tried for a hit, and those that are written."""
        marked = [self.prompt.prefixes[marker.block] for marker in self.prompt.markers]
        tried = marked[:2] + marked[-MAX_BREAKPOINTS_TRIED:]
        if not self.implicit:
            return tried, marked[-MAX_WRITES:]
        newest = [end for role, end in self.ends if role in ("user", "tool")][-1:]
        spoken = next(
            (i for i, (role, _) in enumerate(self.ends) if role not in SYSTEM_ROLES), len(self.ends)
        )
        tried += [end for _, end in self.ends[:spoken][-1:] + self.ends[-MAX_ENDS_TRIED - 1 :]]
        return tried + newest, marked[1 - MAX_WRITES :] + newest


def messages_of_responses(body: Json) -> list[Json]:
    """A Responses request's input, in the shape of Chat messages."""
    messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    items = body["input"]
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        if "role" in item:
            messages.append(item)
        elif "output" in item:
            messages.append({"role": "tool", "content": item["output"], "tool_call_id": item.get("call_id")})
        else:
            messages.append({"role": "assistant", "tool_calls": [item]})
    return messages


def read(body: Json, messages: list[Json], account: str, *, converts_markers: bool) -> OpenAIPrompt:
    if not messages:
        raise InvalidRequest("at least one message is required")
    prompt = Prompt(account, body["model"], [body.get(name) for name in SETTINGS])
    for tool in body.get("tools") or ():
        prompt.add("tools", dumps(tool))
    ends = []
    for message in messages:
        role = message["role"]
        for part in blocks_of(message.get("content")):
            prompt.add(role, _content(part))
            marked = part.get("prompt_cache_breakpoint") or (converts_markers and part.get("cache_control"))
            if marked and role != "assistant":
                prompt.mark(HALF_HOUR)
        for call in message.get("tool_calls") or ():
            prompt.add(role, dumps(call))
        if prompt.prefixes:
            ends.append((role, prompt.prefixes[-1]))
    return OpenAIPrompt(prompt, ends, (body.get("prompt_cache_options") or {}).get("mode") != "explicit")


def _content(part: Json) -> bytes:
    if "text" in part:
        return str.encode(part["text"])
    fields = {name: value for name, value in part.items() if name not in MARKER_FIELDS}
    return media(fields) if part["type"] in MEDIA_PARTS else dumps(fields)


def check_tool_pairs(messages: list[Json]) -> None:
    unanswered: set[str] = set()
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                raise InvalidRequest(
                    "messages with role 'tool' must answer a preceding message's 'tool_calls'"
                )
            unanswered.remove(message["tool_call_id"])
        elif unanswered:
            raise InvalidRequest(
                f"'tool_calls' must be followed by tool messages: {', '.join(sorted(unanswered))}"
            )
        else:
            unanswered = {call["id"] for call in message.get("tool_calls") or ()}
