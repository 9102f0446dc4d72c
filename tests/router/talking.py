"""A chat client for any dialect, which sends its history through a gateway turn by turn."""

from tests.support import prose
from warmline.jsonio import dumps

PERSONA = prose(1500, 999)
CLAUDE = "claude-sonnet-4-6"
# By name: the path, the field that holds the history, the other fields, and the gateway's settings.
ROUTES = {
    "messages": ("/v1/messages", "messages", {"model": CLAUDE, "max_tokens": 500, "system": PERSONA}, {}),
    "translated": ("/v1/chat/completions", "messages", {"model": CLAUDE}, {"mode": "anthropic-bp"}),
    "chat": ("/v1/chat/completions", "messages", {"model": "gpt-4o"}, {}),
    "responses": ("/v1/responses", "input", {"model": "gpt-4o", "instructions": PERSONA}, {}),
    "gemini": (
        "/v1beta/models/gemini-2.5-flash:generateContent",
        "contents",
        {"systemInstruction": {"parts": [{"text": PERSONA * 2}]}},
        {"upstreams": [{"provider": "gemini"}]},
    ),
}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


class Talk:
    def __init__(self, gateway, route="messages", seed=0):
        self.gateway, self.seed, self.history, self.headers = gateway, seed, [], {}
        self.path, self.field, self.fields, _ = ROUTES[route]
        self.shape = list  # From the whole history to what is sent.

    async def send(self, after=30):
        """Returns what the provider received and answered."""
        runtime, received = self.gateway.runtime, self.gateway.provider.received
        await runtime.advance_to(runtime.clock.now() + after)
        system = [{"role": "system", "content": PERSONA}] * self.path.endswith("completions")
        messages = system + self.shape(self.history)
        if self.field == "contents":
            roles = {"user": "user", "assistant": "model"}
            messages = [
                {"role": roles[each["role"]], "parts": [{"text": each["content"]}]} for each in messages
            ]
        self.asked, earlier = self.fields | {self.field: messages}, len(received)
        self.response = await self.gateway.post(self.asked, self.path, self.headers)
        await runtime.settle()
        assert self.response.status_code == 200, self.response.text
        return next(each for each in received[earlier:] if each.status == 200)

    async def say(self, words=None, after=30):
        number = len(self.history) // 2
        self.history.append(user(words or f"Q{self.seed}x{number}; {prose(30, number)}"))
        arrived = await self.send(after)
        self.history.append(assistant(f"A{self.seed}x{number}; {prose(200, -1 - number)}"))
        return arrived

    async def talk(self, turns):
        return [await self.say() for _ in range(turns)]


def text_of(value):
    return dumps(value).decode()
