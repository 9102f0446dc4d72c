"""Reads an English question into the parts that the verifier compares."""

import re
import tomllib
import unicodedata
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from importlib.resources import files
from itertools import pairwise

import snowballstemmer  # type: ignore[import-untyped]

_TOKEN = re.compile(r"(?<!\w)[-.]?\d+(?:[.,:/-]\d+)*\w*|\w+(?:'\w+)?|!=|\S")
_HYPHEN = re.compile(r"(?<=[^\W\d]{2})-(?=[^\W\d]{2})")
# Also what follows an instruction's colon: "Fix the grammar: he go home".
_QUOTED = re.compile(r"```.*?```|`[^`]+`|\"[^\"]+\"|(?<!\w)'[^']+'(?!\w)|(?<=\w )\w+:\s.+", re.DOTALL)
_CLOSING_MARK = re.compile(r"(?<=[\w`)])[.?]\Z")
_PLAIN_QUOTES = str.maketrans("‘’“”", "''\"\"")
_PUNCTUATION = frozenset(".,;:?!'\"()")
_MIN_COMMON_SHARE = 0.2


@lru_cache(maxsize=20_000)
def _stem(word: str) -> str:
    return str(snowballstemmer.stemmer("english").stemWord(word))


def _listed(name: str) -> frozenset[str]:
    return frozenset(_ENGLISH[name].split())


_ENGLISH = tomllib.loads(files(__package__).joinpath("english.toml").read_text("utf-8"))
_GRAMMAR, _NEGATIONS = _listed("grammar"), _listed("negations")
_COMMON = _GRAMMAR | _listed("framing") | _listed("framing_verbs") | _listed("light") | {"not"}
_SURELY_ENGLISH = _COMMON - _listed("homographs")
_FRAMING, _FRAMING_VERBS, _LIGHT = (
    {_stem(word) for word in _listed(name)} for name in ("framing", "framing_verbs", "light")
)
_ASKING = _listed("asking")
_AFTER_HOW = {word: word for word in _listed("asking_after_how")} | {"come": "why"}
_HEDGE = re.compile(rf"\b(?:{'|'.join(_ENGLISH['hedges'])})\b", re.IGNORECASE)
_COURTESY = re.compile(rf"\A(?:(?:{'|'.join(_ENGLISH['courtesies'])}),? )+", re.IGNORECASE)
_OPENINGS = {
    re.compile(rf"\A(?:{'|'.join(group)})\b", re.IGNORECASE): group[0] for group in _ENGLISH["openings"]
}
_NUMBERS = {word: str(value) for value, word in enumerate(_ENGLISH["numerals"].split())}
_NUMBERS |= {word: word for word in _listed("quantities")}
_SYNONYMS = {_stem(word): _stem(group.split()[0]) for group in _ENGLISH["synonyms"] for word in group.split()}

DECISIVE = {_stem(word) for word in _listed("decisive")}
CONTRASTS = {frozenset(pair.split()) for pair in _ENGLISH["contrasts"]}


class Kind(Enum):
    CONTENT = auto()
    LIGHT = auto()
    FRAMING = auto()
    GRAMMAR = auto()
    NEGATION = auto()
    # Also operators, currency signs and other symbols.
    NUMBER = auto()
    PUNCTUATION = auto()


@dataclass(frozen=True, slots=True)
class Word:
    written: str
    # Equal for two forms of a word, and for synonyms.
    root: str
    kind: Kind
    is_name: bool = False


@dataclass(frozen=True, slots=True)
class Wording:
    text: str
    words: tuple[Word, ...]

    def roots(self, *kinds: Kind) -> list[str]:
        return [word.root for word in self.words if word.kind in kinds]

    @property
    def quotations(self) -> list[str]:
        return _QUOTED.findall(self.text)

    @property
    def verbatim(self) -> str:
        """The text as typed, but for its opening phrase, its first capital and its closing mark."""
        text = _CLOSING_MARK.sub("", _COURTESY.sub("", self.text))
        for opening, phrase in _OPENINGS.items():
            text = opening.sub(phrase, text)
        first, space, rest = text.partition(" ")
        return first.lower() + space + rest if first.lower() in _COMMON else text

    @property
    def asks_for(self) -> set[str]:
        """Such as a time, a place or a reason. Empty if the question words do not say."""
        pairs = pairwise([*(word.written.lower() for word in self.words), "."])
        return {
            _AFTER_HOW.get(after, word) if word == "how" else word for word, after in pairs if word in _ASKING
        }

    @property
    def is_english(self) -> bool:
        words = [word.written.lower() for word in self.words if word.written.isalpha()]
        letters = {letter for letter in self.text if letter.isalpha() and not letter.isascii()}
        if not all(unicodedata.name(letter, "").startswith("LATIN") for letter in letters):
            return False
        common = [word for word in words if word in _COMMON]
        return len(common) >= _MIN_COMMON_SHARE * len(words) and not _SURELY_ENGLISH.isdisjoint(common)


def read(question: str) -> Wording:
    text = unicodedata.normalize("NFC", question).translate(_PLAIN_QUOTES).strip()
    tokens = [
        part for token in _TOKEN.findall(_HYPHEN.sub(" ", _HEDGE.sub("", text))) for part in _spell_out(token)
    ]
    return Wording(text, tuple(_word(token, before) for before, token in pairwise([".", *tokens])))


def _spell_out(token: str) -> list[str]:
    lower = token.lower()
    if spelled := _ENGLISH["contractions"].get(lower):
        return list(spelled.split())
    if lower.endswith("n't"):
        return [lower.removesuffix("n't"), "not"]
    return [token.partition("'")[0] or token]


def _word(token: str, before: str) -> Word:
    lower = token.lower()
    if token in _PUNCTUATION:
        return Word(token, token, Kind.PUNCTUATION)
    if lower in _NUMBERS or not token.replace("_", "a").isalpha():
        return Word(token, _NUMBERS.get(lower, token), Kind.NUMBER)
    if lower in _NEGATIONS:
        return Word(token, "not", Kind.NEGATION)
    is_name = token != "I" and (token[1:] != lower[1:] or (token != lower and before not in ".?!"))
    if lower in _GRAMMAR and not (is_name and token.isupper()):
        return Word(token, lower, Kind.GRAMMAR)
    root = _SYNONYMS.get(_stem(lower), _stem(lower))
    return Word(token, root, Kind.CONTENT if is_name else _weight(root, before.lower()), is_name)


def _weight(root: str, before: str) -> Kind:
    if root in _FRAMING_VERBS:
        return Kind.LIGHT if before.isalpha() and before not in _COMMON else Kind.FRAMING
    return Kind.FRAMING if root in _FRAMING else Kind.LIGHT if root in _LIGHT else Kind.CONTENT
