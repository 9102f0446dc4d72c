"""The translation as a whole: requests one way, and replies, errors and model lists back."""

from datetime import datetime

from warmline import jsonio
from warmline.dialects.base import Dialect, Translation
from warmline.dialects.outcome import Outcome
from warmline.dialects.prompt import Prompt
from warmline.dialects.shapes import as_objects, as_text, parse
from warmline.dialects.sse import StreamReader
from warmline.dialects.translate.reply import error_to_chat, message_to_chat
from warmline.dialects.translate.request import chat_to_messages
from warmline.dialects.translate.stream import MessagesToChat
from warmline.dialects.translate.tools import call_style
from warmline.dialects.translate.trimming import Trimmer
from warmline.models.profiles import ModelProfile

_MAX_QUOTED_BYTES = 1000


class ChatToMessages(Translation):
    is_needed = True

    def __init__(self, upstream: Dialect, asked: Prompt | None = None) -> None:
        super().__init__(upstream, asked)
        self._asked = asked.fields if asked else {}
        self._style = call_style(self._asked)

    def request(self, prompt: Prompt, profile: ModelProfile, *, system_messages: bool) -> Prompt:
        translated = chat_to_messages(prompt.document(), profile, system_messages=system_messages)
        return self.upstream.prompts.read(translated)

    def reply(self, body: bytes) -> tuple[bytes, Outcome]:
        outcome = self.upstream.replies.outcome(message := parse(body))
        if isinstance(message.get("content"), list):
            body = jsonio.dumps(message_to_chat(message, outcome, self._style, Trimmer(self._asked)))
        return body, outcome

    def open_stream(self, *, we_asked_for_usage: bool = False) -> StreamReader:
        return MessagesToChat(self._style, Trimmer(self._asked), include_usage=self._wants_usage)

    def error(self, body: bytes, status: int) -> bytes:
        """The wording is unchanged: clients act on it."""
        document = parse(body)
        wording = as_text(document.get("error")) or body[:_MAX_QUOTED_BYTES].decode(errors="replace").strip()
        return jsonio.dumps(error_to_chat(document, status, wording or f"the upstream answered {status}"))

    def models(self, body: bytes) -> bytes:
        if not isinstance(listed := parse(body).get("data"), list):
            return body
        models = [
            {"object": "model", "created": _timestamp(model.get("created_at")), "owned_by": "anthropic"}
            | model
            for model in as_objects(listed)
        ]
        return jsonio.dumps({"object": "list", "data": models})


def _timestamp(date: object) -> int:
    try:
        return int(datetime.fromisoformat(as_text(date)).timestamp())
    except (ValueError, OverflowError):
        return 0
