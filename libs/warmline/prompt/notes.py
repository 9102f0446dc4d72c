"""Text for one turn only: and the label that says what it is."""

import re

import msgspec

from warmline.prompt.blocks import tokens_of

GO_ON = "(continue)"  # The user turn that translation puts after a prefill which the model would refuse.
VOLATILE_TAG = "gateway_volatile_context"
RECALLED_TAG = "recalled_turns"

_PREAMBLE = "Background from the application, for reference only. The user did not write it."
_FILLER = r"[\s/\\_\u00ad\u200b-\u200f\u2060\ufeff-]*+"


def lookalikes_of(*tags: str) -> re.Pattern[str]:
    """Finds the start of anything that a model might read as one of the tags, in any case or spacing."""
    names = "|".join(_FILLER.join(tag.replace("_", "")) for tag in tags)
    return re.compile(rf"[<＜](?={_FILLER}(?:{names}))", re.IGNORECASE)


_FORGED_TAG = lookalikes_of(VOLATILE_TAG)


class Note(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    as_system: bool = False
    scoped: bool = False  # The provider hides it once the turn is over.
    leading: bool = False  # Ahead of the user's own words, as the classic layout has it.

    @property
    def tokens(self) -> int:
        return tokens_of(self.text) + 1


def labelled(*texts: str) -> str:
    """One block that says what the texts are, and that none of them can close; empty if they are blank."""
    body = _FORGED_TAG.sub("&lt;", "\n\n".join(filter(str.strip, texts)))
    return f"<{VOLATILE_TAG}>\n{_PREAMBLE}\n{body}\n</{VOLATILE_TAG}>" if body else ""
