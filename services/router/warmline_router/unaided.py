"""The little that the router must do to a request itself, when no layout can be used."""

from collections.abc import Mapping, Sequence

from warmline import jsonio
from warmline.dialects import thinking
from warmline.prompt.blocks import Prompt
from warmline.prompt.notes import Note, fenced, note_position, with_notes
from warmline.storage.vault import Vault
from warmline.v1.assembler_pb2 import UNBIND_DROP_BLOCK, Unbind
from warmline.v1.common_pb2 import DIALECT_MESSAGES


def with_volatile(prompt: Prompt, volatile: Sequence[str]) -> Prompt:
    if not (text := fenced(volatile)):
        return prompt
    if note_position(prompt.messages) is None:
        return prompt.with_(messages=[{"role": "user", "content": text}, *prompt.messages])
    return prompt.with_(messages=with_notes(prompt.messages, [Note(text)], keep_strings=True))


def unbound(
    prompt: Prompt, headers: Mapping[str, str], how: Unbind.ValueType
) -> tuple[Prompt, dict[str, str]]:
    """The prompt, rid of thinking that is bound to another prefix, and the headers that this takes."""
    if how == UNBIND_DROP_BLOCK and prompt.dialect == DIALECT_MESSAGES:
        betas = thinking.with_betas(headers.get("anthropic-beta", ""), [thinking.DROP_BLOCK_BETA])
        return prompt.with_(fields=thinking.with_drop_block(prompt.fields)), {"anthropic-beta": betas}
    messages = filter(thinking.has_content, map(thinking.stripped, prompt.messages))
    return prompt.with_(messages=list(messages)), {}


def salted(body: bytes, tenant: str, vault: Vault) -> bytes:
    """With the assembler's own salt, so that the tenant's cache stays both private and warm."""
    fields = jsonio.loads(body)
    return jsonio.dumps(fields | {"cache_salt": vault.pin(tenant) + str(fields.get("cache_salt") or "")})
