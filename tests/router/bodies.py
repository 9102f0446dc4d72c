"""Requests that the router's tests share."""

from tests.support import prose

CLAUDE = "claude-sonnet-4-6"
CHAT = "/v1/chat/completions"
PERSONA = prose(3000)


def history(turns):
    """Ends with the user's message of the last turn."""
    roles = ("user", "assistant")
    return [
        {"role": roles[index % 2], "content": prose(40, seed=index + 1)} for index in range(2 * turns - 1)
    ]


def messages_body(turns=1, **fields):
    return {"model": CLAUDE, "max_tokens": 50, "system": PERSONA, "messages": history(turns)} | fields


def chat_body(turns=1, **fields):
    return {"model": CLAUDE, "messages": [{"role": "system", "content": PERSONA}, *history(turns)]} | fields


def ttls_in(value):
    """The lifetime of each marker, in order."""
    if isinstance(value, list):
        return [ttl for item in value for ttl in ttls_in(item)]
    if not isinstance(value, dict):
        return []
    own = [value["cache_control"].get("ttl", "5m")] if "cache_control" in value else []
    return own + ttls_in(list(value.values()))
