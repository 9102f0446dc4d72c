"""What a user changed in a summary, kept apart so that it outlives a rewrite from the history."""

import re

import msgspec

_MOST_KEPT = 200
_SENTENCE_END = re.compile(r"\n|(?<=[.!?]) |(?<=\u3002)")


class Corrections(msgspec.Struct, frozen=True, gc=False):
    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()

    def after_edit(self, before: str, after: str) -> "Corrections":
        old, new = _sentences(before), _sentences(after)
        added = [each for each in self.added if each not in old or each in new]
        removed = [each for each in self.removed if each not in new]
        return Corrections(
            added=_newest(added + [each for each in new if each not in old]),
            removed=_newest(removed + [each for each in old if each not in new]),
        )


def _sentences(text: str) -> dict[str, None]:
    return dict.fromkeys(filter(None, map(str.strip, _SENTENCE_END.split(text))))


def _newest(sentences: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(sentences))[-_MOST_KEPT:]
