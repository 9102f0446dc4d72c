"""`warmline.toml` as people save and type it."""

from pathlib import Path

import pytest

from warmline.errors import Misconfigured
from warmline.settings import load_settings


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "warmline.toml"
        path.write_bytes(text.encode())
        return load_settings(path)

    return load


def test_a_byte_order_mark_line_ends_and_letter_case_make_no_difference(load):
    settings = load('\ufeffttl = "1H"\r\n\r\nlayout = "Classic "\r\nhost = "LocalHost"\r\n')
    assert (settings.ttl, settings.layout, settings.needs_keys) == ("1h", "classic", False)


def test_a_tilde_in_a_path_is_the_home_folder(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ca.pem").touch()
    settings = load("""
        data_dir = "~/data"
        record = "~/trace.jsonl"
        daily = { template = "~/daily.j2", files = ["~/notices.md", "~notes.md"] }
        cluster = { tls_ca = "~/ca.pem" }
    """)
    assert (settings.data_dir, settings.record) == (tmp_path / "data", tmp_path / "trace.jsonl")
    assert settings.daily.template == tmp_path / "daily.j2"
    assert settings.daily.files == (tmp_path / "notices.md", Path("~notes.md"))
    assert settings.cluster.tls_ca == tmp_path / "ca.pem"


def test_backslashes_that_toml_took_for_escapes_are_refused_with_the_remedy(load):
    with pytest.raises(Misconfigured, match=r"data_dir.*single quotes"):
        load(r'data_dir = "C:\temp\new"')
    assert load(r"data_dir = 'C:\temp\new'").data_dir == Path(r"C:\temp\new")
