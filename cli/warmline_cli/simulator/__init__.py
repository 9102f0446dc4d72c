"""A simulated LLM provider that bills prompts by the real providers' documented cache rules.

It shares no prompt code with the gateway, so it can judge the gateway's layouts. A token is four bytes.
It serves `/v1/messages`, `/v1/messages/count_tokens`, `/v1/chat/completions`, `/v1/responses` and
`/v1/models` under any path prefix, plain and streamed. Any API key is accepted, and has its own cache.

Running it
    provider = SimulatedProvider(clock=time.time, flavour="relay", backends=1)   # an ASGI app
    async with provider.serving() as url: ...        # http://127.0.0.1:PORT, in this event loop
    with provider.serving_in_thread() as url: ...    # the same, for synchronous callers
    httpx.AsyncClient(transport=provider.transport())   # no sockets; any host name will do

Flavours (all serve Messages, by Claude's rules)
    "relay"       A Claude model over Chat caches nothing.
    "openai"      As "relay", but OpenRouter's and Anthropic's request fields are a 400 over Chat.
    "openrouter"  Takes `cache_control` in Chat parts, reports `cost` and `provider`, sends comment lines.
    Over Chat and Responses, GPT-5.6 and later cache at breakpoints and other models cache automatically.
    With several `backends`, unpinned requests rotate. `metadata.user_id` or `prompt_cache_key` pins;
    OpenRouter sticks to `session_id` or the opening messages for ten idle minutes.

Changing it, at any time
    provider.quirks.refuse_1h = True      # see `Quirks`
    provider.rules.min_tokens = 0         # see `Rules`
    provider.latency = 0.2                # real seconds before the headers; `chunk_delay` between chunks
    provider.reply = lambda body: Reply("Hi")   # or return a plain string

Scripting the next generation requests, one step each
    provider.script(
        Fail(429, headers={"retry-after": "1"}),         # an error; `body=` replaces the usual one
        Reply("Looking.", tool_calls=[ToolCall("search", {"q": "x"})]),
        Reply("No.", stop="refusal"),                    # or stop="max_tokens"
        stall := Stall(after_chunks=2),                  # until `stall.release()`; 0 is before the headers
        StreamError(after_chunks=3),                     # an error event inside a 200 stream
        Drop(after_chunks=3),                            # closes the connection; 0 is before the headers
    )

Seeing what arrived (off with `record=False`)
    provider.received[-1]   # a `Received`: path, headers, raw, body, usage, status, backend, disconnected
    provider.usages         # the `Usage` of each billed request: plain, read, written, written_1h, output

Billing without HTTP
    ledger = Ledger()
    bill = ledger.bill("messages", headers, body, now)   # raises InvalidRequest where a provider gives 400
    bill.begin()                                         # its writes become readable; see `bill.usage`
"""

from warmline_cli.simulator.app import SimulatedProvider
from warmline_cli.simulator.exchange import Received
from warmline_cli.simulator.ledger import Bill, Ledger
from warmline_cli.simulator.prompt import Usage
from warmline_cli.simulator.rules import Flavour, Quirks, Rules
from warmline_cli.simulator.script import Drop, Fail, Reply, Stall, StreamError, ToolCall

__all__ = [
    "Bill",
    "Drop",
    "Fail",
    "Flavour",
    "Ledger",
    "Quirks",
    "Received",
    "Reply",
    "Rules",
    "SimulatedProvider",
    "Stall",
    "StreamError",
    "ToolCall",
    "Usage",
]
