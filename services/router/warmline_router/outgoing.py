"""A turn as the next party is to see it: another service, the upstream, or the client."""

from urllib.parse import quote

from warmline import jsonio
from warmline.prompt.blocks import Prompt
from warmline.upstreams.client import Reply
from warmline.upstreams.hosts import ENDPOINTS
from warmline.v1.assembler_pb2 import AssembleRequest
from warmline.v1.common_pb2 import EDIT_APPLIED_SUMMARY
from warmline.v1.summarizer_pb2 import GetContextRequest
from warmline_router import unaided
from warmline_router.messages import Response
from warmline_router.reading import prepared
from warmline_router.sending import headers
from warmline_router.turn import Turn


def context_request(turn: Turn, prompt: Prompt, dry_run: bool) -> GetContextRequest:
    shown, options = headers.for_services(turn.headers), turn.request.options
    return GetContextRequest(
        body=prompt.body, route=turn.route, options=options, headers=shown, dry_run=dry_run
    )


def assemble_request(turn: Turn, prompt: Prompt, dry_run: bool) -> AssembleRequest:
    request = AssembleRequest(
        body=prompt.body,
        route=turn.route,
        headers=headers.for_services(turn.headers),
        options=turn.request.options,
        context=turn.context.context,
        volatile=turn.request.volatile,
        dry_run=dry_run,
        retry=turn.refusals > 0,
        unbind=turn.step.unbind,
    )
    request.route.max_ttl = turn.step.max_ttl
    return request


def upstream_call(turn: Turn) -> tuple[bytes, dict[str, str]]:
    """The body and the headers to send at the turn's current step."""
    sending = headers.for_upstream(turn.request, turn.headers, turn.target.host, turn.route.dialect)
    if layout := turn.sent_layout:
        return layout.body, sending | dict(layout.headers)
    is_own = turn.untouched or turn.step.own
    if (prompt := turn.own if is_own else turn.prompt) is None:
        fields = turn.document if is_own else prepared(turn.document, turn.target)
        return turn.request.body if fields is turn.document else jsonio.dumps(fields), sending
    prompt = unaided.with_volatile(prompt, turn.request.volatile)
    if turn.step.unbind:
        prompt, more = unaided.unbound(prompt, sending, turn.step.unbind)
        sending.update(more)
    return prompt.body, sending


def upstream_url(turn: Turn, suffix: str = "") -> str:
    return turn.target.host.url(ENDPOINTS[turn.route.dialect] + suffix, turn.request.query)


def response(turn: Turn, reply: Reply, body: bytes | None) -> Response:
    returned = headers.for_client(reply.headers)
    returned["x-warmline-request-id"] = turn.id
    if (layout := turn.sent_layout) and EDIT_APPLIED_SUMMARY in layout.edits:
        returned["x-warmline-summary"] = quote(turn.context.context.summary.id)
    if body is None:
        returned["x-accel-buffering"] = "no"  # For a reverse proxy in front of us.
    elif turn.is_translated:
        returned["content-type"] = "application/json"
    return Response(reply.status, returned, body, turn.outcome.usage)
