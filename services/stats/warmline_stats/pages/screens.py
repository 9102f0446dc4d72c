"""Gathers what each screen shows. Each function's result goes to the template of the same name."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from warmline.v1 import stats_pb2 as pb
from warmline.v1.common_pb2 import Verdict
from warmline.verdicts import VERDICTS
from warmline_stats.pages.view import View
from warmline_stats.usage import new_keys, report
from warmline_stats.usage.entries import as_name
from warmline_stats.usage.names import short_name
from warmline_stats.usage.reader import Reader
from warmline_stats.usage.tally import added_up, totals_of

Content = dict[str, object]

_ON_THE_OVERVIEW = 5
_MOST_CHOICES = 200


class Conversation(NamedTuple):
    first: pb.UsageRecord
    last: pb.UsageRecord
    totals: pb.Totals


def figures(view: View, reader: Reader) -> tuple[pb.GetStatsResponse, pb.ListRequestsResponse]:
    stats = report.stats(reader, view.stats_request())
    return stats, report.requests(reader, view.list_request()) if stats.layers else pb.ListRequestsResponse()


def overview(view: View, reader: Reader) -> Content:
    stats, recent = figures(view, reader)
    latest, _ = _latest(reader, recent.requests, _ON_THE_OVERVIEW) if recent.requests else ([], False)
    calls = recent.requests[: view.limit if "limit" in view.query else _ON_THE_OVERVIEW]
    return _choices(view, reader) | {"stats": stats, "conversations": latest, "recent": calls}


def conversations(view: View, reader: Reader) -> Content:
    latest, has_more = _latest(reader, report.requests(reader, view.list_request()).requests, view.limit)
    return _choices(view, reader) | {"conversations": latest, "has_more": has_more}


def requests(view: View, reader: Reader) -> Content:
    return _choices(view, reader) | {"listed": report.requests(reader, view.list_request())}


def conversation(view: View, reader: Reader) -> Content:
    """Two tenants may use one name. An operator who names neither gets the one that used it last."""
    newest = reader.details(1)
    tenant = newest[0].tenant if newest else as_name(view.query.get("tenant", view.tenant))
    reader = reader.only("tenant", [tenant])
    listed = report.requests(reader, view.list_request())
    found = _described(reader, [(tenant, as_name(view.query["conversation"]))])
    until_ms = int(listed.requests[0].record.started_at * 1000) + 1 if listed.requests else 0
    return {
        "conversation": found[0] if found else None,
        "listed": listed,
        "top_turn": int(added_up(reader.until(until_ms).sums("session").values()).requests),
        "is_own": tenant == as_name(view.tenant),
    }


BY_NAME = {screen.__name__: screen for screen in (overview, conversations, requests, conversation)}


def _latest(reader: Reader, calls: Iterable[pb.PricedCall], limit: int) -> tuple[list[Conversation], bool]:
    """Also says whether there are more. Roll-ups know only the hour, so the newest `calls` go first."""
    keys = dict.fromkeys((call.record.tenant, call.record.session) for call in calls if call.record.session)
    has_more = len(keys) > limit
    if not has_more:
        by_hour, has_more = reader.latest_sessions(limit + 1)
        keys |= dict.fromkeys((tenant, session) for tenant, session in by_hour if session)
    found = _described(reader, list(keys)[:limit])
    return sorted(found, key=lambda each: -each.last.started_at), has_more or len(keys) > limit


def _described(reader: Reader, keys: Sequence[tuple[str, str]]) -> list[Conversation]:
    sums = reader.only("session", [session for _, session in keys]).sums("tenant", "session")
    ends = ((key, reader.ends(*key)) for key in keys if key in sums)
    read = pb.UsageRecord.FromString
    return [
        Conversation(read(first), read(last), totals_of(sums[key]))
        for key, (first, last) in ends
        if first and last
    ]


def _choices(view: View, reader: Reader) -> Content:
    """The values that each filter can have, with their labels, and whether a provider key is new."""
    visible = reader.of_all_time(None if view.is_operator else as_name(view.tenant))
    names = ("tenant", "model", "upstream")
    rows = visible.combinations(*names)
    choices = {
        name: {value: value for value in sorted({row[at] for row in rows} - {""})[:_MOST_CHOICES]}
        for at, name in enumerate(names)
    }
    verdicts = (verdict for verdict in visible.busiest("verdict") if verdict and verdict in VERDICTS)
    choices["verdict"] = {short_name(Verdict.DESCRIPTOR, each): VERDICTS[each].label for each in verdicts}
    keys = new_keys.of_provider_keys(choices["tenant"])
    could_replace = keys if len(keys) > 1 or not view.is_operator else []
    has_new_key = any(new_keys.is_new(reader.connection, key, view.now) for key in could_replace)
    return {"offered": choices, "has_new_key": has_new_key}
