import pytest
from pytest import approx

from tests.stats.records import PRICES, M, call, usage
from warmline.models.prices import PriceList
from warmline.settings.stats import PriceOverride
from warmline.v1 import common_pb2 as common
from warmline.v1 import stats_pb2 as pb
from warmline_stats.usage.accounting import tally_of
from warmline_stats.usage.tally import added_up, totals_of

PRICE_LIST = PriceList({name: PriceOverride(**rates) for name, rates in PRICES.items()})
BLOCKS = [
    common.Block(kind=common.BLOCK_KIND_BP1, tokens=100, marker=common.TTL_1H),
    common.Block(kind=common.BLOCK_KIND_BP4, tokens=300, marker=common.TTL_5M),
]


def totals(*records):
    return totals_of(added_up(tally_of(record, PRICE_LIST) for record in records))


def money(*records):
    figures = totals(*records)
    return approx((figures.cost_usd, figures.saved_usd, figures.added_usd))


def test_a_write_that_is_never_read_is_a_loss():
    assert money(call(usage(written=M))) == (1.25, -0.25, -0.25)
    assert money(call(usage(hour=M))) == (2, -1, -1)


def test_rates_are_weighted_by_tokens_and_money():
    figures = totals(
        call(usage(written=M), first_token_seconds=3),
        call(usage(read=M, plain=2 * M, output=M), first_token_seconds=1),
    )
    assert (figures.cost_usd, figures.saved_usd) == approx((8.35, 0.65))
    assert (figures.request_hit_rate, figures.token_hit_rate, figures.saving_rate) == approx(
        (0.5, 0.25, 0.65 / 9)
    )
    assert (figures.hit_first_token_seconds, figures.miss_first_token_seconds) == (1, 3)


@pytest.mark.parametrize(
    "purpose", [common.PURPOSE_PING, common.PURPOSE_SUMMARY, common.PURPOSE_DAILY_DIGEST]
)
def test_the_gateways_own_calls_only_cost(purpose):
    records = call(), call(usage(read=M, output=M // 10), purpose=purpose)
    assert money(*records) == (0.7, 0.3, 0.3)
    assert (totals(*records).requests, totals(*records).hits, totals(*records).gateway_calls) == (1, 1, 1)


@pytest.mark.parametrize(
    ("fields", "added"),
    [
        ({"edits": []}, 0),
        ({"edits": [common.EDIT_PINNED, common.EDIT_SORTED_TOOLS]}, 0),
        ({"cached_without_us": True}, 0),
        ({"cached_without_us": True, "client_marked_share": 0.5}, 0.45),
        ({"cached_without_us": True, "edits": [common.EDIT_MOVED_SYSTEM_LINES], "blocks": BLOCKS}, 0.675),
    ],
)
def test_warmline_claims_only_what_would_not_have_been_cached_anyway(fields, added):
    assert money(call(**fields)) == (0.1, 0.9, added)
    assert totals(call(**fields)).estimated_added_calls == bool(added)


def test_warmline_is_charged_for_the_writes_beyond_the_clients_markers():
    record = call(usage(read=M, written=M), cached_without_us=True, client_marked_share=0.5)
    assert money(record) == (1.35, 0.65, -0.25)


def test_the_providers_own_charge_wins_and_never_inflates_a_saving():
    assert money(call(usage(read=M, cost_usd=0.05))) == (0.05, 0.45, 0.45)
    assert money(call(usage(read=M, cost_usd=7))) == (7, 0.9, 0.9)
    assert money(call(usage(read=M, cost_usd=0))) == (0, 0, 0)
    assert money(call(usage(plain=M, cost_usd=0.5))) == (0.5, 0, 0)


def test_writes_of_an_unstated_lifetime_are_priced_by_their_markers():
    assert money(call(usage(written=4 * M, ttl_reported=False), blocks=BLOCKS)) == (5.75, -1.75, -1.75)


def test_an_unknown_price_is_unknown_and_not_zero():
    figures = totals(call(model="nobody-lists-this"), call(common.Usage(), status=429))
    assert not any(map(figures.HasField, ("cost_usd", "saved_usd", "added_usd", "saving_rate")))
    assert (figures.token_hit_rate, figures.requests, figures.failed_calls) == (1, 2, 1)


def test_a_partly_known_sum_says_what_it_leaves_out():
    figures = totals(call(), call(model="nobody-lists-this"), call(common.Usage(), status=0, partial=True))
    assert (figures.cost_usd, figures.unknown_cost_calls) == (approx(0.1), 2)


def test_no_cache_figures_is_not_a_miss():
    figures = totals(call(usage(plain=M, cache_reported=False)))
    assert (figures.cost_usd, figures.estimated_calls) == (1, 1)
    assert not any(map(figures.HasField, ("saved_usd", "request_hit_rate", "token_hit_rate")))


def test_list_prices_are_an_estimate_only_on_a_relay_that_has_no_prices_of_its_own():
    direct = totals(call(usage(read=100_000), model="claude-sonnet-4-6"))
    assert (direct.cost_usd, direct.saved_usd, direct.estimated_calls) == approx((0.03, 0.27, 0))
    assert totals(call(model="claude-sonnet-4-6", via_relay=True)).estimated_calls == 1
    assert totals(call(via_relay=True)).estimated_calls == 0


def test_a_summarys_saving_stays_out_of_the_measured_one():
    figures = totals(call(tokens_saved_by_summary=2 * M))
    assert (figures.saved_usd, figures.estimated_summary_saving_usd) == approx((0.9, 0.2))


def test_observing_claims_only_what_the_client_does_not_already_save():
    figures = totals(call(usage(read=M, plain=M), edits=[], would_be=usage(read=1000)))
    assert (figures.saved_usd, figures.added_usd, figures.estimated_would_add_usd) == approx((0.9, 0, 0.9))


def test_a_stored_answer_is_free_and_does_not_claim_a_write_premium():
    assert money(call(usage(written=M), layer=pb.LAYER_RESULT)) == (0, 1, 1)
    assert money(call(usage(written=M), layer=pb.LAYER_RESULT, cached_without_us=True)) == (0, 1, 0.1)


async def test_misses_are_ranked_by_money_lost(books):
    small = [
        call(usage(plain=M), verdict=common.VERDICT_PREFIX_CHANGED, missed_tokens=M // 10) for _ in range(3)
    ]
    await books.record(*small, call(usage(written=M), verdict=common.VERDICT_EXPIRED, missed_tokens=M))
    ranked = [(row.label, row.totals.requests, row.totals.lost_usd) for row in (await books.stats()).verdicts]
    assert ranked == [("expired", 1, 1.15), ("prefix changed", 3, 0.27)]


async def test_each_layer_is_rated_on_the_requests_that_reached_it(books):
    await books.record(
        call(usage(plain=M), layer=pb.LAYER_RESULT),
        call(usage(plain=M), layer=pb.LAYER_SEMANTIC, missed_layers=[pb.LAYER_RESULT]),
        call(usage(read=M, plain=M), missed_layers=[pb.LAYER_RESULT, pb.LAYER_SEMANTIC]),
        call(usage(plain=M), layer=pb.LAYER_KV),
    )
    rows = [
        (row.layer, row.lookups, row.request_hit_rate, row.token_hit_rate, row.saved_usd)
        for row in (await books.stats()).layers
    ]
    assert rows == [
        (pb.LAYER_RESULT, 3, 1 / 3, 1 / 4, 1),
        (pb.LAYER_SEMANTIC, 2, 1 / 2, 1 / 3, 1),
        (pb.LAYER_UNSPECIFIED, 1, 1, 1 / 2, 0.9),
        (pb.LAYER_KV, 1, 0, 0, 0),
    ]
