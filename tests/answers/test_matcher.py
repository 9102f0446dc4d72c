"""Pairs written and labelled by a model for these tests."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmline_answers.semantic.matcher import MATCHERS
from warmline_answers.semantic.verifier import SAME_MEANING
from warmline_answers.semantic.wording import read

DIFFERENT = [
    ("Hello, how are you?", "What is 17 times 23?"),
    ("What is 2 + 3?", "What is 2 * 3?"),
    ("What is 10 minus 4?", "What is 4 minus 10?"),
    ("What is the square of -3?", "What is the square of 3?"),
    ("What is a - b?", "What is b - a?"),
    ("Can I book a table for two?", "Can I book a table for six?"),
    ("Can I send $500 abroad?", "Can I send €500 abroad?"),
    ("Why is x != y true?", "Why is x = y true?"),
    ("What is the capital of Austria?", "What is the capital of Australia?"),
    ("what is the weather in dallas", "what is the weather in houston"),
    ("How do I install it?", "How do I install it on Windows?"),
    ("Is vitamin A good for the skin?", "Is vitamin E good for the skin?"),
    ("Why is my card working?", "Why isn't my card working?"),
    ("Why can I log in but not pay?", "Why can I not log in but pay?"),
    ("Can I travel with a visa?", "Can I travel without a visa?"),
    ("How do I enable notifications?", "How do I disable notifications?"),
    ("How do I turn on the alarm?", "How do I turn off the alarm?"),
    ("How do I get emails from you?", "How do I stop getting emails from you?"),
    ("Should I stretch before running?", "Should I stretch after running?"),
    ("Can I use a virtual card?", "Can I get a virtual card?"),
    ("Are you open on Sunday?", "Are you open on Saturday?"),
    ("Why did the dog bite the man?", "Why did the man bite the dog?"),
    ("How do I convert miles to kilometres?", "How do I convert kilometres to miles?"),
    ("How do I move money to savings?", "How do I move money from savings?"),
    ("Is there a bus from york to leeds?", "Is there a bus to york from leeds?"),
    ("What is chocolate milk?", "What is milk chocolate?"),
    ("Which firm acquired the bank?", "Which firm was acquired by the bank?"),
    ("Does Ann like Bob?", "Does Ann know Bob?"),
    ("Why does Ann like the boss?", "Why does the boss like Ann?"),
    ("Can I call you?", "Can you call me?"),
    ("What is my name?", "What is your name?"),
    ("What did he say to her?", "What did she say to him?"),
    ("Who is the mayor?", "Who was the mayor?"),
    ("When is the meeting?", "Where is the meeting?"),
    ("Why do I verify my identity?", "How do I verify my identity?"),
    ('Translate "I can come" into French', 'Translate "I could come" into French'),
    ("Fix the grammar: he go to the school", "Fix the grammar: he goes to school"),
]
SAME = [
    ("How do I reset my password?", "how can i reset my password"),
    ("I lost my phone, what should I do?", "What should I do if I lost my phone?"),
    ("Why can’t I log in?", "Why am I unable to log in?"),
    ("Is there a fee for sending money abroad?", "Is there a charge to send money abroad?"),
    ("Can I book a table for two?", "Could I book a table for 2, please?"),
]
DIFFERENT_CODE = [
    ("What does `foo` return?", "What does `Foo` return?"),
    ("Why does print(a) fail?", "Why does print() fail?"),
    ("What does or do in Python?", "What does and do in Python?"),
    ("How do I sort a list in Python?", "How do I sort a list in place in Python?"),
    ("When should I run git add .", "When should I run git add"),
    ("Node is not defined", "node is not defined"),
    ("What does rm -r dir do?", "What does rm - r dir do?"),
]


def similarity(embedder, a, b):
    return float(embedder.embed(a) @ embedder.embed(b))


@pytest.mark.parametrize(("a", "b"), DIFFERENT)
def test_a_different_question_is_refused_however_close_its_vector(a, b):
    for matcher in MATCHERS.values():
        assert not matcher.accepts(read(a), read(b), similarity=1.0)


@pytest.mark.parametrize(("a", "b"), SAME)
def test_faq_accepts_a_rewording(embedder, a, b):
    assert MATCHERS["faq"].accepts(read(a), read(b), similarity(embedder, a, b))


def test_code_accepts_only_another_opening(embedder):
    a, b = "How do I reverse a list in Python?", "Please, how can I reverse a list in Python"
    assert MATCHERS["code"].accepts(read(a), read(b), similarity(embedder, a, b))
    assert [pair for pair in DIFFERENT_CODE if MATCHERS["code"].accepts(*map(read, pair), 1.0)] == []


@pytest.mark.parametrize(
    "question",
    [
        "Was ist in der Box?",
        "Comment annuler ma carte ?",
        "¿Cómo cambio a mi plan?",
        "Is mijn kaart in orde?",
        "Come si fa a pagare?",
        "What does 密码 mean?",
        "12345",
    ],
)
def test_other_languages_are_not_judged(question):
    assert not read(question).is_english


_WORDS = sorted({word for pair in DIFFERENT + SAME for text in pair for word in text.split()})
questions = st.lists(st.sampled_from(_WORDS) | st.text(max_size=4), max_size=12).map(" ".join).map(read)


@given(questions, questions)
def test_every_rule_is_symmetric_and_passes_a_question_against_itself(a, b):
    for rule in SAME_MEANING:
        assert rule(a, b) == rule(b, a)
        assert not rule(a, a)
