"""The little that the router must do to a request itself, when no layout can be used."""

from collections.abc import Mapping, Sequence

from warmline.jsonio import Json
from warmline.prompt import THINKING_KINDS, Prompt, parts_of, text_part
from warmline.v1.assembler_pb2 import UNBIND_DROP_BLOCK, Unbind
from warmline.v1.common_pb2 import DIALECT_MESSAGES

_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_CHAT_THINKING = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")


def with_volatile(prompt: Prompt, volatile: Sequence[str]) -> Prompt:
    """Adds it after the newest user message or tool result, which is never inside a tool round."""
    if not (items := [item for item in volatile if item.strip()]):
        return prompt
    note = "\n".join(["<gateway_volatile_context>", *items, "</gateway_volatile_context>"])
    messages = list(prompt.messages)
    heard = [index for index, message in enumerate(messages) if message.get("role") in ("user", "tool")]
    newest = heard[-1] if heard else -1
    if not heard or messages[newest]["role"] == "tool":
        messages.insert(newest + 1, {"role": "user", "content": note})
    elif isinstance(text := messages[newest].get("content"), str):
        messages[newest] = messages[newest] | {"content": f"{text}\n\n{note}"}
    else:
        messages[newest] = messages[newest] | {"content": [*parts_of(messages[newest]), text_part(note)]}
    return prompt.with_(messages=messages)


def unbound(
    prompt: Prompt, headers: Mapping[str, str], how: Unbind.ValueType
) -> tuple[Prompt, dict[str, str]]:
    """The prompt, rid of thinking that is bound to another prefix, and the headers that this takes."""
    thinking = prompt.fields.get("thinking") or {"type": "adaptive"}
    if how == UNBIND_DROP_BLOCK and prompt.dialect == DIALECT_MESSAGES and isinstance(thinking, dict):
        dropping = thinking | {"block_binding": {"prefix_mismatch_behavior": "drop_block"}}
        betas = ",".join(filter(None, (headers.get("anthropic-beta"), _BINDING_BETA)))
        return prompt.with_(fields=prompt.fields | {"thinking": dropping}), {"anthropic-beta": betas}
    messages = map(_without_thinking, prompt.messages)
    return prompt.with_(
        messages=[each for each in messages if each.get("content") != [] or len(each) > 2]
    ), {}


def _without_thinking(message: Json) -> Json:
    if message.get("role") != "assistant":
        return message
    kept = {name: value for name, value in message.items() if name not in _CHAT_THINKING}
    if isinstance(message.get("content"), list):
        kept["content"] = [part for part in parts_of(message) if part.get("type") not in THINKING_KINDS]
    return kept
