"""/cache-stats and its JSON. The page is one document: its policy lets it load nothing but itself."""

import base64
import hashlib
from importlib.resources import files

import jinja2
from markupsafe import Markup, escape

from warmline.jsonio import dumps
from warmline.models.prices import prompt_tokens, written_tokens
from warmline.v1 import stats_pb2 as pb
from warmline_stats.pages import drawing, export, wording
from warmline_stats.pages.view import NAME_FILTERS, View
from warmline_stats.usage.names import short_name

_STYLE, _SCRIPT = (
    files(__package__).joinpath("templates", name).read_text("utf-8") for name in ("page.css", "page.js")
)


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _with_code(text: str) -> Markup:
    """Backticks in our own advice become <code>."""
    parts = text.split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else escape(part)
        for index, part in enumerate(parts)
    )


_HEADERS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "content-security-policy": (
        f"default-src 'none'; style-src {_source(_STYLE)}; script-src {_source(_SCRIPT)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
}

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("warmline_stats.pages"),
    autoescape=True,
    auto_reload=False,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters.update(
    code=_with_code,
    commas="{:,}".format,
    length_of="{:.2f}%".format,
    dollars=wording.dollars,
    money=wording.money,
    percent=wording.percent,
    seconds=wording.seconds,
    counted=wording.counted,
    prompt_tokens=prompt_tokens,
    written_tokens=written_tokens,
    verdict_name=lambda row: short_name(row.DESCRIPTOR.fields_by_name["verdict"].enum_type, row.verdict),
)
_templates.globals.update(wording=wording, drawing=drawing, style=Markup(_STYLE), script=Markup(_SCRIPT))


def as_html(view: View, stats: pb.GetStatsResponse, recent: pb.ListRequestsResponse) -> pb.GetPageResponse:
    filters = {name: view.query[name] for name in (*NAME_FILTERS, "verdict", "until") if name in view.query}
    html = _templates.get_template("page.html").render(
        view=view, filters=filters, stats=stats, recent=recent.requests
    )
    return _response(html.encode(), "text/html; charset=utf-8")


def as_json(view: View, stats: pb.GetStatsResponse, recent: pb.ListRequestsResponse) -> pb.GetPageResponse:
    return _response(dumps(export.document(stats, recent)), "application/json")


def _response(body: bytes, content_type: str) -> pb.GetPageResponse:
    return pb.GetPageResponse(body=body, headers={"content-type": content_type, **_HEADERS})
