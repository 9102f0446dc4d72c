import json

from click.testing import CliRunner

from bench.threshold import main


def test_the_benchmark_shows_what_recall_finds_and_costs(tmp_path):
    pets = [
        {"id": pet, "speaker": "A", "text": f"My {pet} is well."} for pet in ("cat", "dog", "goat", "newt")
    ]
    conversation = {
        "speakers": ["A", "B"],
        "sessions": [{"messages": [said]} for said in pets],
        "qa": [
            {"question": f"The {said['id']}?", "answer": "Well", "evidence": [said["id"]]} for said in pets
        ]
        * 2,
    }
    (file := tmp_path / "qa.jsonl").write_text(json.dumps(conversation))

    output = CliRunner().invoke(main, [str(file), "--tokens", "13000", "--threshold", "4000"]).stdout

    bill, evidence, bill_without, evidence_without = map(float, output.splitlines()[2].split("|")[2:-1])
    assert evidence == 1 > evidence_without and bill_without < bill < 1
