"""Tells apart questions that an embedding model finds alike but that have different answers.

An embedding is nearly blind to word order, negation, numbers, names and opposites. Each rule here looks for
one such difference, and a single objection rules a candidate out.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

from warmline_answers.semantic.wording import CONTRASTS, DECISIVE, Kind, Wording

Rule = Callable[[Wording, Wording], bool]

# A longer question has too many ways to change its meaning by moving a word.
_MOST_WORDS_REORDERED = 6
_ARTICLES = frozenset({"a", "an", "the"})


def added_words(a: Wording, b: Wording) -> set[str]:
    """The subject matter that only one of the questions has."""
    return set(a.roots(Kind.CONTENT)) ^ set(b.roots(Kind.CONTENT))


def numbers_differ(a: Wording, b: Wording) -> bool:
    return a.roots(Kind.NUMBER) != b.roots(Kind.NUMBER)


def quotations_differ(a: Wording, b: Wording) -> bool:
    return a.quotations != b.quotations


def names_differ(a: Wording, b: Wording) -> bool:
    names = {word.written.lower() for word in a.words + b.words if word.is_name}
    in_a, in_b = ({word.written.lower() for word in side.words} & names for side in (a, b))
    return in_a != in_b


def negation_differs(a: Wording, b: Wording) -> bool:
    """More negations on one side, or a negation that has moved from one shared word to another."""
    in_a, in_b = _negated(a), _negated(b)
    shared = _shared(a, b)
    return len(in_a) != len(in_b) or bool(shared & {*in_a} - {*in_b} and shared & {*in_b} - {*in_a})


def asks_for_another_thing(a: Wording, b: Wording) -> bool:
    return bool(a.asks_for and b.asks_for and not a.asks_for & b.asks_for)


def word_replaced(a: Wording, b: Wording) -> bool:
    """Opposites lie as close together as synonyms do, so only listed synonyms may replace a word."""
    in_a, in_b = (set(side.roots(Kind.CONTENT, Kind.LIGHT)) for side in (a, b))
    return bool(in_a - in_b and in_b - in_a)


def decisive_word_added(a: Wording, b: Wording) -> bool:
    return bool(DECISIVE & added_words(a, b))


def roles_swapped(a: Wording, b: Wording) -> bool:
    """Lets the clauses of a short question change places, but not the words that play parts in them."""
    shared = _shared(a, b)
    in_a, in_b = (
        [root for root in side.roots(Kind.CONTENT, Kind.NUMBER) if root in shared] for side in (a, b)
    )
    if in_a == in_b:
        return False
    if max(len(in_a), len(in_b)) > _MOST_WORDS_REORDERED or sorted(in_a) != sorted(in_b):
        return True
    is_rotation = any(in_a[cut:] + in_a[:cut] == in_b for cut in range(len(in_a)))
    names = {word.root for word in a.words + b.words if word.is_name}
    return not is_rotation or len(names) > 1 or _trade_places(a, b, shared)


def direction_differs(a: Wording, b: Wording) -> bool:
    """Such as "to savings" against "from savings", or an active sentence against a passive one."""
    in_a, in_b = _introductions(a), _introductions(b)
    return a.roots(Kind.GRAMMAR).count("by") != b.roots(Kind.GRAMMAR).count("by") or any(
        frozenset((ours, theirs)) in CONTRASTS
        for root in in_a.keys() & in_b.keys()
        for ours in in_a[root] - in_b[root]
        for theirs in in_b[root] - in_a[root]
    )


def persons_swapped(a: Wording, b: Wording) -> bool:
    """Such as "can I pay you" against "can you pay me"."""
    in_a, in_b = _persons_around(a), _persons_around(b)
    return any((second, verb, first) in in_b for first, verb, second in in_a - in_b)


def reworded(a: Wording, b: Wording) -> bool:
    """In code, any character may matter: case, spacing and the smallest word."""
    return a.verbatim != b.verbatim


SAME_MEANING: tuple[Rule, ...] = (
    numbers_differ,
    quotations_differ,
    names_differ,
    negation_differs,
    asks_for_another_thing,
    word_replaced,
    decisive_word_added,
    roles_swapped,
    direction_differs,
    persons_swapped,
)


def _shared(a: Wording, b: Wording) -> set[str]:
    return set(a.roots(Kind.CONTENT, Kind.NUMBER)) & set(b.roots(Kind.CONTENT, Kind.NUMBER))


def _negated(wording: Wording) -> list[str]:
    roots = [*wording.roots(Kind.NEGATION, Kind.CONTENT), ""]
    return [root for before, root in pairwise(roots) if before == "not"]


def _trade_places(a: Wording, b: Wording, shared: set[str]) -> bool:
    """Whether two words are joined alike in both questions, but the other way round."""
    in_a, in_b = _links(a, shared), _links(b, shared)
    return any((second, link, first) in in_b for first, link, second in in_a)


def _links(wording: Wording, anchors: set[str]) -> set[tuple[str, tuple[Kind, ...], str]]:
    words = [word for word in wording.words if word.root not in _ARTICLES]
    places = [place for place, word in enumerate(words) if word.root in anchors]
    return {
        (words[start].root, tuple(word.kind for word in words[start + 1 : end]), words[end].root)
        for start, end in pairwise(places)
    }


def _introductions(wording: Wording) -> dict[str, set[str]]:
    """The grammar words that stand right before each other word."""
    introductions: dict[str, set[str]] = defaultdict(set)
    run: set[str] = set()
    for word in wording.words:
        if word.kind is Kind.GRAMMAR:
            run.add(word.root)
        else:
            introductions[word.root] |= run
            run = set()
    return introductions


def _persons_around(wording: Wording) -> set[tuple[str, str, str]]:
    persons = {"i": "i", "me": "i", "we": "i", "us": "i", "you": "you", "they": "they", "them": "they"}
    roots = [
        persons.get(w.root, w.root) for w in wording.words if w.kind is not Kind.GRAMMAR or w.root in persons
    ]
    return {
        (first, verb, second)
        for first, verb, second in zip(roots, roots[1:], roots[2:], strict=False)
        if first in persons and second in persons
    }
