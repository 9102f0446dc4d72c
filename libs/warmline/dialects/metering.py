"""What limits must read in any dialect: which models a request asks, and how much a stream has said."""

import re

from warmline.dialects.shapes import as_objects, as_text
from warmline.jsonio import Json

_SAID = re.compile(
    rb'"(?:text|content|delta|thinking|reasoning|reasoning_content|refusal|partial_json|arguments)":\s*'
    rb'"((?:[^"\\\n]++|\\.)*+)"'
)


def other_models(fields: Json) -> list[str]:
    """Those that a request names besides its own: the provider's fallbacks, and tools such as an advisor.

    An empty name stands for a choice that is left to the provider.
    """
    routed = fields.get("models") or []
    entries = [*as_objects(fields.get("fallbacks")), *as_objects(fields.get("tools"))]
    names = [*map(as_text, routed if isinstance(routed, list) else [routed])]
    names += [as_text(entry["model"]) for entry in entries if entry.get("model")]
    fallbacks = fields.get("fallbacks") or []
    if fields.get("preset") or not isinstance(fallbacks, list):
        return [*names, ""]
    return names + [each for each in fallbacks if isinstance(each, str)]


def runs_unwatched(fields: Json) -> bool:
    """Whether the provider goes on after the call has ended, so that its usage is never seen."""
    return bool(fields.get("background"))


def bytes_said(lines: bytes) -> int:
    """Of the model's own words in whole lines of a reply, without the events around them."""
    return sum(map(len, _SAID.findall(lines)))
