import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from tests.answers.client import asking, text_of, user
from tests.support import eventually
from warmline.settings.answers import AnswerSettings
from warmline.v1.common_pb2 import ForgetRequest
from warmline_answers.semantic.embedder import Embedder

pytestmark = pytest.mark.usefixtures("embedder")

ASKED, REWORDED = "How do I reset my password?", "Can you tell me how to reset my password"
ENGLISH_MODEL = "Xenova/all-MiniLM-L6-v2"


async def test_a_rewording_hits_on_another_replica_until_it_is_forgotten(start_replica, database_url):
    first, second = [await (await start_replica(database_url)).with_model_loaded() for _ in range(2)]
    await first.teach(ASKED, "Use the link.", profile="faq")
    await first.teach("How do I close my account?", "Write to us.", profile="faq")

    found = await second.lookup(REWORDED, profile="faq")
    assert (text_of(found), found.hit.by_meaning) == ("Use the link.", True)
    assert not (await second.lookup(ASKED, profile="faq")).hit.by_meaning
    assert await second.using("sk-second").answer(REWORDED, profile="faq") is None

    await second.call("Forget", ForgetRequest())
    assert await second.answer(REWORDED, profile="faq") is None
    assert await second.sql("SELECT vector FROM answers") == []

    await first.teach(ASKED, "Call us.", profile="faq")
    assert await second.answer(REWORDED, profile="faq") == "Call us."


async def test_only_the_final_question_is_matched_by_meaning(start_replica):
    client = await (await start_replica()).with_model_loaded()
    note = "<gateway_volatile_context>The plan is {}.</gateway_volatile_context>"
    await client.teach(ASKED, "Use the link.", profile="faq")
    await client.teach(note.format("active") + ASKED, "Ask your admin.", profile="faq")

    assert await client.answer(note.format("active") + REWORDED, profile="faq") == "Ask your admin."
    others = [
        asking(note.format("still active") + ASKED),
        asking(REWORDED, system="Answer in French."),
        asking(REWORDED, temperature=1),
        asking(REWORDED, messages=[user("I use the app."), user(REWORDED)]),
        asking(f"Please\n{ASKED}"),
    ]
    assert [body for body in others if await client.answer(body, profile="faq")] == []
    assert await client.answer(REWORDED, profile="faq", version="2") is None


async def test_the_last_line_of_code_keeps_its_indentation(start_replica):
    client = await (await start_replica()).with_model_loaded()
    snippet = "What does this print?\nfor this in that:\n    pass\n{}print(this and that)"
    await client.teach(snippet.format(""), "One line.", profile="code")

    assert await client.answer(snippet.format("    "), profile="code") is None


async def test_the_verifier_picks_the_right_one_of_several_near_questions(start_replica, database_url):
    client = await (await start_replica(database_url)).with_model_loaded()
    for route in ("from Paris to Rome", "from Rome to Paris", "from Paris to Milan"):
        await client.teach(f"How do I book a train {route}?", route, profile="faq")

    assert (
        await client.answer("How can I book a train from Rome to Paris?", profile="faq")
        == "from Rome to Paris"
    )
    assert await client.answer("How can I book a train from Milan to Paris?", profile="faq") is None


async def test_a_chinese_rewording_hits_but_not_a_near_miss_or_a_translation(start_replica):
    client = await (await start_replica()).with_model_loaded()
    await client.teach("从北京到上海的高铁要多久？", "五小时。", profile="faq")
    await client.teach(ASKED, "Use the link.", profile="faq")

    assert await client.answer("請問北京到上海的高鐵需要多長時間", profile="faq") == "五小时。"
    assert await client.answer("从上海到北京的高铁要多久？", profile="faq") is None
    assert await client.answer("如何重置我的密码？", profile="faq") is None


async def test_what_the_model_cannot_judge_gets_exact_matches_only(start_replica):
    client = await (await start_replica()).with_model_loaded()
    for question in (
        "Wie kann ich mein Passwort ändern?",
        "How do I " + "go on and " * 99,
    ):
        await client.teach(question, "So.", profile="faq")
        assert await client.answer(question, profile="faq") == "So."
        assert await client.answer(question + "?", profile="faq") is None


def test_a_downloaded_model_loads_without_the_hub(embedder, monkeypatch):
    monkeypatch.delattr("warmline_answers.semantic.embedder.hf_hub_download")
    assert Embedder(AnswerSettings().embedding_model).version == embedder.version


def test_saved_weights_give_the_vectors_of_their_onnx_export(tmp_path):
    for name in ("tokenizer.json", "config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name))
    saved, exported = Embedder(str(tmp_path)), Embedder(ENGLISH_MODEL)

    assert saved.embed(ASKED) == pytest.approx(exported.embed(ASKED), abs=1e-5)
    assert exported.embed("如何重置我的密码？") is None


async def test_a_model_from_a_folder_never_uses_another_models_vectors(start_replica, tmp_path):
    (tmp_path / "model/onnx").mkdir(parents=True)
    for name in ("tokenizer.json", "onnx/model.onnx"):
        (tmp_path / "model" / name).symlink_to(hf_hub_download(ENGLISH_MODEL, name))
    old = await (await start_replica()).with_model_loaded()
    new = await (await start_replica(embedding_model=str(tmp_path / "model"))).with_model_loaded()
    await old.teach(ASKED, "Use the link.", profile="faq")

    assert await new.answer(ASKED, profile="faq") == "Use the link."
    assert await new.answer(REWORDED, profile="faq") is None
    await new.teach(ASKED, "Use the link.", profile="faq")
    assert await new.answer(REWORDED, profile="faq") == "Use the link."


def test_importing_the_index_before_the_model_does_not_crash():
    modules = "warmline_answers.semantic.local_index, warmline_answers.semantic.embedder"
    assert subprocess.run([sys.executable, "-c", f"import {modules}"]).returncode == 0


async def test_without_a_model_exact_matches_still_hit(start_replica, tmp_path, caplog):
    client = await start_replica(embedding_model=str(tmp_path))
    await client.teach(ASKED, "Use the link.", profile="faq")

    assert await client.answer(ASKED, profile="faq") == "Use the link."
    assert not (await client.peek(REWORDED, profile="faq")).searched_by_meaning
    await eventually(lambda: "Only exact matches will hit" in caplog.text)


async def test_nothing_that_was_said_is_readable_in_storage_or_logs(start_replica, tmp_path, caplog):
    caplog.set_level("DEBUG")
    client = await (await start_replica()).using("sk-planted-key").with_model_loaded()
    labels = {"version": "planted-version", "tags": ["planted-tag"]}
    await client.teach(
        "Where is my planted question?", "A planted answer.", "planted-session", profile="faq", **labels
    )
    assert await client.answer("where is my planted question", profile="faq", **labels) == "A planted answer."

    stored = b"".join(path.read_bytes() for path in tmp_path.glob("warmline.db*"))
    assert b"answers" in stored and b"planted" not in stored
    assert "planted" not in caplog.text
