"""Google's Vertex AI, which serves each maker's models under a project, a location and a publisher."""

import os
import re
from functools import cached_property, partial
from typing import Any
from urllib.parse import SplitResult, urlsplit

from msgspec.structs import replace

from warmline import jsonio
from warmline.dialects import Dialect
from warmline.dialects.chat import CHAT
from warmline.dialects.messages import MESSAGES
from warmline.dialects.shapes import as_object, as_text
from warmline.errors import Misconfigured, NotFound
from warmline.providers import cloud
from warmline.providers.base import Call, Decoder, Facts

_PATH = re.compile(
    r"(?P<base>(?P<root>.*?)/v1(?:beta1)?(?:/projects/[^/]+/locations/(?P<location>[^/]+))?)(?P<endpoint>/.*|)"
)
_HOST = re.compile(r"([a-z\d-]+)-aiplatform\.|aiplatform\.(\w+)\.rep\.")
_GEMINI_PATH = re.compile(
    r"(?P<root>.*?)(?:/v1(?:beta1)?(?P<place>/projects/[^/]+/locations/[^/]+))?"
    r"/v1(?P<is_early>alpha|beta)?(?P<call>/models/[^/]+:(generateContent|streamGenerateContent|countTokens))"
)
_COUNTED = re.compile("contents|tools|system_?instruction|generation_?config", re.IGNORECASE)
_API_KEYS = ("AIza", "AQ.")  # Anything else is an access token.


class Vertex(cloud.Cloud[dict[str, str]]):
    def facts_at(self, address: SplitResult) -> Facts:
        """An address may leave the project to the environment. An API key, for Gemini, needs none."""
        path = _PATH.fullmatch(address.path.rstrip("/"))
        base = path["base"] if path else f"{address.path.rstrip('/')}/v1"
        project = os.environ.get("ANTHROPIC_VERTEX_PROJECT_ID") or os.environ.get("GOOGLE_CLOUD_PROJECT")
        if project and not (path and path["location"]):
            host = _HOST.match(address.hostname or "")
            base += f"/projects/{project}/locations/{host[1] or host[2] if host else 'global'}"
        return replace(self.facts, exact_path=base)

    def region(self, url: str, model: str) -> str:
        path = _PATH.fullmatch(urlsplit(url).path)
        return path["location"] if path and path["location"] not in (None, "global") else ""

    def key_headers(self, key: str, dialect: Dialect) -> dict[str, str]:
        return {"x-goog-api-key": key} if key.startswith(_API_KEYS) else super().key_headers(key, CHAT)

    def addressed(self, call: Call) -> Call:
        """Nothing but models is served: the same token opens all else that the project holds."""
        whole = urlsplit(call.url).path if call.method == "POST" else ""
        if path := _GEMINI_PATH.fullmatch(whole):
            return _to_gemini(call, path)
        base, endpoint = (path["base"], path["endpoint"]) if (path := _PATH.fullmatch(whole)) else ("", "")
        if endpoint not in (CHAT.endpoint, "/embeddings", MESSAGES.endpoint, MESSAGES.counting_endpoint):
            raise NotFound("Vertex does not serve this endpoint")
        if "/projects/" not in base:
            raise Misconfigured("upstreams.url: on Vertex it must end in /v1/projects/NAME/locations/NAME")
        if endpoint.startswith(MESSAGES.endpoint):
            return _to_claude(call, base, is_count=endpoint == MESSAGES.counting_endpoint)
        fields = jsonio.loads(call.body)
        if as_text(fields.get("model")).startswith("gemini"):
            fields["model"] = f"google/{fields['model']}"
        url = cloud.at_path(call.url, f"{base}/endpoints/openapi{endpoint}")
        return Call(url, call.headers, jsonio.dumps_long(fields))

    def identity(self) -> dict[str, str]:
        credentials, transport = self._credentials
        headers: dict[str, str] = {}
        if not credentials.valid:
            credentials.refresh(transport)
        credentials.apply(headers)
        return headers

    def signed(self, call: Call, identity: dict[str, str]) -> Call:
        return replace(call, headers=call.headers | identity)

    def decoder(self, call: Call, status: int) -> Decoder | None:
        return cloud.claude_errors(status) if status >= 400 and "/publishers/anthropic/" in call.url else None

    @cached_property
    def _credentials(self) -> tuple[Any, Any]:
        import google.auth
        from google.auth.transport.requests import Request

        transport = partial(Request(), timeout=cloud.SIGN_IN_SECONDS)
        return google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0], transport


def _to_gemini(call: Call, path: re.Match[str]) -> Call:
    base = f"{path['root']}/{'v1beta1' if path['is_early'] else 'v1'}{path['place'] or ''}"
    call = replace(call, url=cloud.at_path(call.url, f"{base}/publishers/google{path['call']}"))
    if not path["call"].endswith(":countTokens"):
        return call
    fields = jsonio.loads(call.body)  # Vertex counts a request's parts, without a request around them.
    fields = (
        as_object(fields.get("generateContentRequest") or fields.get("generate_content_request")) or fields
    )
    return replace(
        call, body=jsonio.dumps_long({name: fields[name] for name in filter(_COUNTED.match, fields)})
    )


def _to_claude(call: Call, base: str, *, is_count: bool) -> Call:
    fields, headers = cloud.hosted_claude(call)
    name, date = cloud.name_and_date(model := as_text(fields.pop("model", "")))
    model = f"{name}@{date}" if date else model
    cloud.move_version(fields, headers, first="vertex-2023-10-16")
    if is_count:
        fields["model"], action = model, "count-tokens:rawPredict"
    else:
        action = cloud.in_path(model, "@") + (":streamRawPredict" if fields.get("stream") else ":rawPredict")
    url = cloud.at_path(call.url, f"{base}/publishers/anthropic/models/{action}")
    return Call(url, headers, jsonio.dumps_long(fields))


PROVIDER = Vertex
