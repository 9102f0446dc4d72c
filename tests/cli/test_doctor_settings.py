"""The doctor finds fault with the settings that would stop `serve`."""

import sys

import pytest
from click.testing import CliRunner

from warmline_cli.main import warmline
from warmline_cli.simulator import SimulatedProvider


@pytest.fixture
def doctor(tmp_path):
    def run(settings):
        (config := tmp_path / "warmline.toml").write_text(settings)
        words = ["doctor", "--config", str(config), "--data-dir", str(tmp_path / "data")]
        return CliRunner().invoke(warmline, words, input="n\n")

    return run


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ('daily = { schedule = "daily", files = ["notices.md"] }', "daily.schedule"),
        ('daily.digest.model = "claude-haiku-4-5"', "daily.digest"),
        ('summaries = { model = "claude-haiku-4-5", upstream = "missing" }', "summaries.upstream"),
    ],
)
def test_a_table_that_the_summarizer_refuses_is_a_fault(doctor, settings, name):
    result = doctor(settings)
    assert f"fault  settings       {name}:" in result.output
    assert result.exit_code == 1


def test_checking_the_daily_settings_refreshes_nothing(doctor, tmp_path):
    provider = SimulatedProvider()
    with provider.serving_in_thread() as url:
        result = doctor(f"""
            upstreams = [{{ url = "{url}", api_key = "a-key" }}]
            daily = {{ urls = ["{url}/v1/models"], digest.model = "claude-haiku-4-5" }}
        """)
    assert (result.exit_code, provider.received) == (0, [])
    assert not [*(tmp_path / "data").glob("*.txt")]


@pytest.mark.parametrize(
    ("settings", "module", "extra", "exit_code"),
    [
        ('cluster.traces_endpoint = "http://127.0.0.1:1"', "warmline.rpc.tracing", "`otel`", 1),
        ('answers.tenants.support.profile = "faq"', "warmline_answers.semantic.cache", "`semantic`", 0),
    ],
)
def test_a_missing_extra_is_named_where_needed(doctor, monkeypatch, settings, module, extra, exit_code):
    assert extra not in doctor(settings).output
    monkeypatch.setitem(sys.modules, module, None)
    assert extra not in doctor("").output
    result = doctor(settings)
    assert extra in result.output
    assert result.exit_code == exit_code
