"""Reads a question into the parts that the verifier compares."""

from warmline_answers.semantic.wording import chinese, english
from warmline_answers.semantic.wording.parts import Wording


def read(question: str) -> Wording | None:
    """None in a language whose near misses the verifier could not tell from rewordings."""
    return chinese.read(question) or english.read(question)
