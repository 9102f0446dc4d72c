"""`[answers]`: the result cache and the semantic cache."""

from warmline.settings.base import Section


class AnswerSettings(Section):
    pass
