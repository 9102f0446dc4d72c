"""Tells a prompt that does not fit the model from a provider's other refusals."""

import re

TOO_LONG = re.compile(
    rb"(prompt|input) is too long|maximum (context|prompt|model) len|context.(length|window|limit).exceeded"
    rb"|(exceed|longer than|greater than|too l(ong|arge) for).{0,60}context.(length|size|window|limit)"
    rb"|context.(length|size|window|limit).{0,30}(exceed|is only|of only)"
    rb"|input token count.{0,30}exceeds|range of input length|exceeded model token limit",
    re.IGNORECASE,
)
_REPLY_LIMIT = re.compile(rb"max_(completion_|output_|new_)?tokens", re.IGNORECASE)
_INPUT = re.compile(rb"input|prompt|messages", re.IGNORECASE)
_REPLY_TOKENS = re.compile(
    rb"(?:too large: |\+ )(\d{1,9})"
    rb"|(\d{1,9}) (?:output tokens|(?:tokens )?(?:in|for) the (?:completion|output))"
)
_WINDOW_TOKENS = re.compile(rb"(?:context length (?:is|of)(?: only)?|>|\\u003e) (\d{1,9})")
_ERROR_BYTES = 4096


def is_overflow(status: int, error_body: bytes) -> bool:
    """Many refusals add the reply's limit to the input. Where that limit takes most room, it is to blame."""
    error = error_body[:_ERROR_BYTES]
    if status not in (400, 413, 422) or not TOO_LONG.search(error):
        return False
    reply, window = _REPLY_TOKENS.search(error), _WINDOW_TOKENS.search(error)
    if reply and window:
        return 2 * int(reply[1] or reply[2]) <= int(window[1])
    return not _REPLY_LIMIT.search(error) or _INPUT.search(error) is not None
