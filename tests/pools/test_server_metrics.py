import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.pools.members import pool_of, served_by
from warmline_router.reporting.server_metrics import Reading, parse

VLLM = """# TYPE vllm:prefix_cache_hits_total counter
vllm:prefix_cache_hits_total{engine="0"} 500.0
vllm:prefix_cache_hits_total{engine="1"} 250.0
vllm:prefix_cache_queries_total{engine="0"} 1000.0
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.75
vllm:num_preemptions_total 3
vllm:time_to_first_token_seconds_sum 2.0
vllm:time_to_first_token_seconds_count 8
"""
SGLANG = """sglang:cached_tokens_total{cache_source="device"} 30\r
sglang:cached_tokens_total{cache_source="host"} 10\r
sglang:prompt_tokens_total 80\r
sglang:token_usage NaN\r
sglang:token_usage{broken\r
sglang:evicted_tokens_total 7\r
"""
LLAMA = "llamacpp:prompt_tokens_total 10\nllamacpp:prompt_tokens_cached_total 30\n"


@pytest.mark.parametrize(
    ("text", "server", "figures"),
    [
        (
            VLLM,
            "vLLM",
            {"hit_ratio": 0.75, "kv_usage_ratio": 0.5, "preempted_requests": 3, "first_token_seconds": 0.25},
        ),
        (SGLANG, "SGLang", {"hit_ratio": 0.5, "evicted_tokens": 7}),
        (LLAMA, "llama.cpp", {"hit_ratio": 0.75, "computed_tokens": 10}),
        ("llamacpp:prompt_tokens_total 10", "llama.cpp", {"computed_tokens": 10}),
        ("<html>", "publishes no known metrics", {}),
    ],
)
def test_published_figures_are_read_and_others_are_not_made_up(text, server, figures):
    assert parse(text) == Reading(server, figures)


@given(st.text('{}=",\\ 1a#', max_size=12))
def test_a_malformed_line_hides_no_other(tail):
    assert parse(f"vllm:num_preemptions_total{tail}\n{VLLM}").figures["hit_ratio"] == 0.75


async def test_the_figures_are_on_metrics_and_the_command_line(start_gateway, start_member, run):
    server, stopped = await start_member("measured"), await start_member()
    server.metrics = VLLM
    gateway = await start_gateway(upstreams=[server.upstream])
    await served_by(gateway, "a")
    await gateway.settle()
    assert await gateway.metric('warmline_server_hit_ratio{upstream="measured"}') == 0.75

    await stopped.stop()
    shown = await run("pools", *(f"--upstream={each['url']}/v1" for each in pool_of([server, stopped])))
    assert "vLLM" in shown and "75.0%" in shown and "does not answer" in shown
    assert {path for path, _ in server.checks} == {"/metrics"}
