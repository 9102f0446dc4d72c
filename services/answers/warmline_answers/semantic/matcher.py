"""Decides whether two questions may share an answer."""

from dataclasses import dataclass

from warmline_answers.semantic.verifier import SAME_MEANING, Rule, added_words, reworded
from warmline_answers.semantic.wording import Wording


@dataclass(frozen=True)
class Matcher:
    min_similarity: float
    rules: tuple[Rule, ...]

    def accepts(self, a: Wording, b: Wording, similarity: float) -> bool:
        # An added word often narrows a question ("card" to "virtual card"), so each one raises the bar.
        bar = self.min_similarity + _PER_ADDED_WORD * len(added_words(a, b))
        return similarity >= bar and not any(rule(a, b) for rule in self.rules)


_PER_ADDED_WORD = 0.05

MATCHERS = {
    "faq": Matcher(min_similarity=0.8, rules=SAME_MEANING),
    "code": Matcher(min_similarity=0.9, rules=(reworded,)),
}
