"""Whose conversation a request is, as far as its client says."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import NamedTuple

from warmline.dialects.shapes import as_object
from warmline.prompt.blocks import Prompt
from warmline.v1.common_pb2 import Options

_SESSION_HEADERS = (
    "x-claude-code-session-id",
    "x-openwebui-chat-id",
    "x-conversation-id",
    "x-session-id",
    "x-session-affinity",
    "session-id",
    "session_id",
    "thread-id",
    "thread_id",
)
_SESSION_FIELDS = ("session_id", "litellm_session_id")
SESSION_IN_USER_ID = re.compile(r'"session_id"\s*:\s*"([^"]+)"|_session_([\w-]+)')
_LONGEST_SESSION = 256


class Owner(NamedTuple):
    session: str = ""
    user: str = ""

    @staticmethod
    def of(prompt: Prompt, options: Options, headers: Mapping[str, str]) -> "Owner":
        users = (
            as_object(prompt.fields.get("metadata")).get("user_id"),
            prompt.fields.get("safety_identifier"),
            prompt.fields.get("user"),
            headers.get("x-openwebui-user-id"),
        )
        session = options.session or session_named_by(headers, prompt)
        return Owner(session, "\n".join(str(user) for user in users if user))

    @property
    def digest(self) -> bytes:
        return sha256(ascii((self.session, self.user)).encode()).digest()


def session_named_by(headers: Mapping[str, str], prompt: Prompt) -> str:
    names = [headers[name] for name in _SESSION_HEADERS if name in headers]
    names += [prompt.fields.get(name) or "" for name in _SESSION_FIELDS]
    match prompt.fields.get("metadata"):
        case {"user_id": str(user_id)} if found := SESSION_IN_USER_ID.search(user_id):
            names.append(found[1] or found[2])
    return str(next(filter(None, names), ""))[:_LONGEST_SESSION]
