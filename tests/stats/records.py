"""Usage records with round figures: $1 for a million plain tokens, and Claude's usual multiples."""

import uuid

from tests.support import START
from warmline.auth import Caller
from warmline.v1 import common_pb2 as common
from warmline.v1 import stats_pb2 as pb

MODEL = "claude-round"
PRICES = {"*round*": {"input": 1, "output": 5}}
M = 1_000_000
DAY = 86_400
OPERATOR = Caller("local", is_operator=True)


def usage(plain=0, read=0, written=0, hour=0, output=0, **more):
    counts = {"plain_tokens": plain, "read_tokens": read, "write_5m_tokens": written, "write_1h_tokens": hour}
    return common.Usage(
        **counts, output_tokens=output, **{"cache_reported": True, "ttl_reported": True} | more
    )


def call(counts=None, **fields):
    usual = {
        "request_id": uuid.uuid4().hex,
        "started_at": START,
        "model": MODEL,
        "upstream": "relay",
        "status": 200,
        "edits": [common.EDIT_ADDED_MARKERS],
    }
    return pb.UsageRecord(usage=usage(read=M) if counts is None else counts, **usual | fields)


class Books:
    """The service, with less typing."""

    def __init__(self, service, runtime):
        self.service, self.runtime = service, runtime

    async def record(self, *records, caller=OPERATOR):
        await self.service.record_usage(pb.RecordUsageRequest(records=records), caller)

    async def stats(self, caller=OPERATOR, group_by=0, limit=0, timeline=False, **filter):
        request = pb.GetStatsRequest(filter=filter, group_by=group_by, limit=limit, timeline=timeline)
        return await self.service.get_stats(request, caller)

    async def totals(self, *records, **filter):
        await self.record(*records)
        return (await self.stats(**filter)).totals

    async def listed(self, caller=OPERATOR, **filter):
        request = pb.ListRequestsRequest(filter=filter, page_size=1000)
        return (await self.service.list_requests(request, caller)).requests

    async def page(self, caller=OPERATOR, json=False, **query):
        return (await self.service.get_page(pb.GetPageRequest(json=json, query=query), caller)).body.decode()
