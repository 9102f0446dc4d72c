"""Pairs written and labelled by a model for these tests."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from warmline_answers.semantic.matcher import MATCHERS
from warmline_answers.semantic.verifier import RULES
from warmline_answers.semantic.wording import read
from warmline_answers.semantic.wording.parts import Language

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
    ("What is (1+2)*3?", "What is 1+2*3?"),
    ("How do I cook rice?", "How do I cook brown rice?"),
    ("Can I return an item?", "Can I return a used item?"),
    ("Can I take ibuprofen?", "Can I take ibuprofen with alcohol?"),
    ("What is the dose?", "What is the dose for a child?"),
    ("Why does the teacher like the new student?", "Why does the new student like the teacher?"),
    ("Which doctor called my mother?", "Which doctor did my mother call?"),
    ("Does the old phone work with the new charger?", "Does the new phone work with the old charger?"),
    ("How do I reset my password?", "如何重置我的密码？"),
    ("他是谁的爸爸？", "谁是他的爸爸？"),
    ("谁打败了曹操？", "曹操打败了谁？"),
    ("手术后多久可以运动？", "手术后可以运动多久？"),
    ("你在哪里？", "你去哪里？"),
    ("他欠我钱怎么办？", "我欠他钱怎么办？"),
    ("管理员怎么删除用户？", "怎么删除管理员用户？"),
    ("如何申请取消？", "如何取消申请？"),
    ("怎么退款，多久到账？", "多久退款，怎么到账？"),
    ("怎么登录？", "怎么不能登录？"),
    ("为什么不能退款？", "为什么没退款？"),
    ("可以不去吗？", "不可以去吗？"),
    ("可以带什么？", "需要带什么？"),
    ("能退款吗？", "退款了吗？"),
    ("你吃了什么？", "你吃什么？"),
    ("什么时候发的货？", "什么时候发货？"),
    ("有房子怎么贷款？", "房子怎么贷款？"),
    ("把他打了怎么办？", "他打了怎么办？"),
    ("这个重要吗？", "这个重吗？"),
    ("三个月的利息是多少？", "三月的利息是多少？"),
    ("三四天能到吗？", "34天能到吗？"),
    ("2²等于多少？", "22等于多少？"),
    ("5!等于多少？", "5等于多少？"),
    ("（1＋2）＊3等于几？", "1＋2＊3等于几？"),
    ("100Mbps够用吗？", "100MBps够用吗？"),
    ("把我能来翻译成英文", "把我可以来翻译成英文"),
    ("髮是什么意思？", "發是什么意思？"),
    ("「购买」的近义词", "「买」的近义词"),
    ("怎么退款\0到银行卡？", "怎么退款\0到余额？"),
]
SAME = [
    ("How do I reset my password?", "how can i reset my password"),
    ("I lost my phone, what should I do?", "What should I do if I lost my phone?"),
    ("Why can’t I log in?", "Why am I unable to log in?"),
    ("Is there a fee for sending money abroad?", "Is there a charge to send money abroad?"),
    ("Can I book a table for two?", "Could I book a table for 2, please?"),
    ("Why was I charged a fee for the transfer?", "Why is there a fee for the transfer?"),
    ("My refund has yet to show up", "My refund hasn't appeared"),
    ("如何重置我的密码？", "請問密碼要怎麼重設"),
    ("我忘记密码了，怎么找回？", "密码忘了如何找回"),
    ("ＶＩＰ可以用三十天吗？", "vip能不能用30天"),
    ("ETF是什么意思？", "ETF是啥意思"),
    ("怎么更换手机号？", "手机号码如何修改？"),
    ("退款多久能到账？", "退款需要多长时间到账？"),
    ("会议是什么时候？", "会议是几点？"),
    ("订单发货了吗？", "我的订单已经发货了没有？"),
]
DIFFERENT_CODE = [
    ("What does `foo` return?", "What does `Foo` return?"),
    ("Why does print(a) fail?", "Why does print() fail?"),
    ("What does or do in Python?", "What does and do in Python?"),
    ("How do I sort a list in Python?", "How do I sort a list in place in Python?"),
    ("When should I run git add .", "When should I run git add"),
    ("Node is not defined", "node is not defined"),
    ("What does rm -r dir do?", "What does rm - r dir do?"),
    ("为什么print（1）报错？", "为什么print(1)报错？"),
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
    for a, b in (
        ("How do I reverse a list in Python?", "Please, how can I reverse a list in Python"),
        ("如何在Python中反转列表？", "请问怎么在Python中反转列表"),
    ):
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
        "パスワードを変更する方法は？",
        "12345",
    ],
)
def test_other_languages_are_not_judged(question):
    assert read(question) is None


def test_most_chinese_rewordings_hit_and_no_near_miss_does(embedder):
    lines = (Path(__file__).parents[2] / "bench/semantic_chinese.tsv").read_text("utf-8").splitlines()
    pairs = [line.split("\t") for line in lines[1:]]
    accepts = MATCHERS["faq"].accepts

    assert [(a, b) for a, b, same in pairs if same == "0" and accepts(read(a), read(b), 1.0)] == []
    sample = [(a, b) for a, b, same in pairs if same == "1"][::3]
    assert sum(accepts(read(a), read(b), similarity(embedder, a, b)) for a, b in sample) > 0.7 * len(sample)


def questions_in(language):
    texts = [
        text for pair in DIFFERENT + SAME for text in pair if read(text) and read(text).language is language
    ]
    opening, joint = ("What", " ") if language is Language.ENGLISH else ("什么", "")
    words = sorted({word for text in texts for word in (text.split() if joint else text)})
    drawn = st.lists(st.sampled_from(words) | st.sampled_from(words) | st.text(max_size=2), max_size=12)
    wordings = drawn.map(lambda words: read(joint.join([opening, *words])))
    return wordings.filter(lambda wording: wording and wording.language is language)


QUESTIONS = {language: questions_in(language) for language in Language}


@pytest.mark.parametrize("language", Language)
@settings(suppress_health_check=[HealthCheck.filter_too_much])
@given(st.data())
def test_every_rule_is_symmetric_and_passes_a_question_against_itself(language, data):
    a, b = data.draw(st.tuples(*[QUESTIONS[language]] * 2))
    for rule in RULES[language]:
        assert rule(a, b) == rule(b, a)
        assert not rule(a, a)
