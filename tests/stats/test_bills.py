"""From a provider's own usage fields to dollars."""

import csv
import io

import pytest
from pytest import approx

from tests.dialects.samples import encode
from tests.stats.records import MODEL, M, call, usage
from tests.stats.test_money import totals
from warmline import jsonio
from warmline.dialects.usage import read_usage
from warmline.errors import InvalidRequest
from warmline.models.prices import PriceList, context_tokens
from warmline.v1 import common_pb2 as common
from warmline.v1 import stats_pb2 as pb
from warmline_stats.pages.export import write_calls
from warmline_stats.usage.entries import entry_of

DECEMBER_2026 = 1_798_000_000  # Listed prices have dates.
OPUS, SONNET = "claude-opus-4-8", "claude-sonnet-4-6"
PASS = {"type": "message", "input_tokens": 2000, "cache_read_input_tokens": 8000, "output_tokens": 500}
CHAT = {"prompt_tokens": 10_000, "completion_tokens": 500}
REASONED = {"completion_tokens_details": {"reasoning_tokens": 300}}


def read(counts, **reply):
    """Only a Responses reply has `output`, and it counts the cache inside the input."""
    document = jsonio.loads(encode({"usage": counts, **reply}))
    return read_usage(document, cache_is_inside_input="output" in reply)


def bill(model, counts, **reply):
    return totals(call(read(counts, **reply), model=model, started_at=DECEMBER_2026))


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"total_tokens": 10_500, **REASONED}, (10_000, 0, 500)),
        ({"total_tokens": 10_800, **REASONED}, (10_000, 0, 800)),
        ({"total_tokens": 10_800}, (10_000, 0, 800)),
        ({"completion_tokens": 100, **REASONED}, (10_000, 0, 400)),
        ({"total_tokens": 10_500, "num_cached_tokens": 8000}, (2000, 8000, 500)),
        ({"total_tokens": 18_500, "cache_read_input_tokens": 8000}, (10_000, 8000, 500)),
    ],
)
def test_reasoning_and_cached_tokens_count_once_wherever_they_are_reported(more, expected):
    found = read(CHAT | more)
    assert (found.plain_tokens, found.read_tokens, found.output_tokens) == expected


def test_gemini_bills_thoughts_tool_prompts_and_searches():
    counts = {"promptTokenCount": 100, "toolUsePromptTokenCount": 40, "trafficType": "ON_DEMAND_FLEX"}
    found = read(
        None,
        usageMetadata=counts | {"candidatesTokenCount": 7, "thoughtsTokenCount": 30},
        candidates=[{"groundingMetadata": {"webSearchQueries": ["a", "b"]}}],
    )
    more = {"summed": True, "context_tokens": 100, "service_tier": "flex", "web_searches": 2}
    assert found == usage(plain=140, output=37, ttl_reported=False, **more)


def test_xai_states_its_charge_in_ticks():
    assert bill("unlisted", CHAT | {"cost_in_usd_ticks": 25 * 10**8}).cost_usd == 0.25


@pytest.mark.parametrize(
    ("model", "terms", "factor"),
    [
        (OPUS, {"speed": "fast"}, 2),
        (OPUS, {"speed": "fast", "inference_geo": "us"}, 2.2),
        (OPUS, {"speed": "standard", "inference_geo": "not_available", "service_tier": "standard"}, 1),
        (SONNET, {"service_tier": "batch"}, 0.5),
        ("gpt-5", {"service_tier": "flex"}, 0.5),
    ],
)
def test_tiers_speeds_and_regions_change_the_cost_and_the_saving(model, terms, factor):
    standard, served = bill(model, PASS), bill(model, PASS | terms)
    assert (served.cost_usd, served.saved_usd) == approx(
        (factor * standard.cost_usd, factor * standard.saved_usd)
    )
    assert not served.estimated_calls


def test_openai_names_the_tier_beside_the_usage():
    assert bill("gpt-5", CHAT, service_tier="priority").cost_usd == approx(2 * bill("gpt-5", CHAT).cost_usd)


@pytest.mark.parametrize("more", [{"speed": "fast"}, {"server_tool_use": {"web_search_requests": 1}}])
def test_a_charge_that_is_not_listed_makes_the_cost_an_estimate(more):
    assert (bill(MODEL, PASS).estimated_calls, bill(MODEL, PASS | more).estimated_calls) == (0, 1)


def test_searches_add_to_the_cost_and_leave_the_saving():
    plain, searched = bill(SONNET, PASS), bill(SONNET, PASS | {"server_tool_use": {"web_search_requests": 3}})
    assert (searched.cost_usd, searched.saved_usd) == approx((plain.cost_usd + 0.03, plain.saved_usd))
    calls = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")]
    assert read({"input_tokens": 9}, output=calls).web_searches == 1


def test_each_model_in_a_call_is_billed_at_its_own_prices():
    def cost(*steps):
        figures = bill(SONNET, PASS | {"iterations": steps})
        return figures.cost_usd if figures.HasField("cost_usd") else None

    sonnet, opus = bill(SONNET, PASS).cost_usd, bill(OPUS, PASS).cost_usd
    advice, fallback = (
        PASS | {"type": kind, "model": OPUS} for kind in ("advisor_message", "fallback_message")
    )
    assert cost(PASS, advice, PASS) == approx(2 * sonnet + opus)
    assert cost(PASS | {"model": SONNET}, fallback) == approx(sonnet + opus)
    assert cost(PASS | {"model": SONNET, "output_tokens": 0}, fallback) == approx(opus)
    assert cost(PASS, advice | {"model": "unlisted"}) is None


@pytest.mark.parametrize(
    ("more", "size"),
    [
        ({"server_tool_use": {"web_search_requests": 0}}, 10_000),
        ({"server_tool_use": {"web_fetch_requests": 1}}, 0),
        ({"iterations": [PASS, PASS | {"input_tokens": 5000}]}, 10_000),
        ({"iterations": [PASS, PASS | {"type": "advisor_message"}]}, 10_000),
        ({"iterations": [PASS | {"type": "compaction"}, PASS]}, 0),
    ],
)
def test_a_sum_over_several_passes_is_not_taken_for_the_size_of_the_prompt(more, size):
    assert context_tokens(read(PASS | more)) == size


def test_a_missing_read_price_is_not_taken_for_no_discount():
    qwen = totals(call(usage(read=1000), model="qwen/qwen3-max"))
    assert (qwen.saving_rate, qwen.estimated_calls) == (approx(0.9), 1)
    other = totals(call(usage(read=1000), model="gpt-4"))
    assert (other.HasField("saved_usd"), other.estimated_calls) == (False, 1)


def test_bedrocks_names_have_their_regions_prices():
    anywhere, regional = (bill(f"{place}.anthropic.{OPUS}", PASS).cost_usd for place in ("global", "us"))
    assert regional == approx(1.1 * anywhere)


def test_an_unknown_cost_does_not_become_zero_beside_other_calls():
    unlisted = call(model="unlisted")
    assert not totals(unlisted, call(layer=pb.LAYER_RESULT)).HasField("cost_usd")
    assert not totals(call(), call(model="unlisted", purpose=common.PURPOSE_SUMMARY)).HasField(
        "gateway_cost_usd"
    )


def test_a_call_with_an_advisor_is_checked_and_exported():
    with pytest.raises(InvalidRequest, match="plain_tokens"):
        entry_of(call(usage(other_models=[usage(plain=-1)])), "tenant", 0, PriceList({}))
    file, record = io.StringIO(), call(usage(plain=M, speed="fast", other_models=[usage(plain=1)]))
    write_calls(file, [pb.PricedCall(record=record)], header=True)
    [row] = csv.DictReader(file.getvalue().splitlines())
    assert (row["model"], row["speed"], row["cost_usd"]) == (MODEL, "fast", "")
