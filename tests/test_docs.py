"""Links in the manual, and mentions of its pages elsewhere, lead somewhere."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))


def tokens_of(page):
    return MarkdownIt("js-default").parse(page.read_text("utf-8"))


def links_in(page):
    inline = (child for token in tokens_of(page) for child in token.children or ())
    addresses = (urlsplit(link) for each in inline if (link := each.attrGet("href") or each.attrGet("src")))
    return [address for address in addresses if not address.scheme]


def anchors_in(page):
    """As GitHub makes them from headings."""
    tokens = tokens_of(page)
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *MANUAL], ids=lambda page: page.name)
def test_every_link_and_anchor_resolves(page):
    for link in links_in(page):
        target = page.parent / unquote(link.path) if link.path else page
        assert target.exists(), link.geturl()
        assert not link.fragment or unquote(link.fragment) in anchors_in(target), link.geturl()


def test_the_readme_lists_every_page():
    assert set(MANUAL) <= {ROOT / link.path for link in links_in(ROOT / "README.md")}


def test_pages_that_code_and_charts_name_exist():
    folders = ("bench", "cli", "deploy", "examples", "libs", "protos", "services", "tests", "tools")
    files = (file for folder in folders for file in (ROOT / folder).rglob("*") if is_source(file))
    named = {
        name for file in files for name in re.findall(r"(?<![\w/])docs/\w+\.md", file.read_text("utf-8"))
    }
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def is_source(file):
    return file.suffix in (".py", ".proto", ".toml", ".yaml", ".sh", ".txt", ".html", ".tpl")
