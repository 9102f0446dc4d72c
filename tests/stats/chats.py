"""A client that keeps a conversation's history, as a chat app does."""

from tests.support import prose


class Chat:
    def __init__(self, gateway, model="claude-sonnet-4-6", tokens=6000, seed=0, path="/v1/messages"):
        self.gateway, self.path, self.seed, self.turns = gateway, path, seed, 0
        self.system, self.messages, self.headers = prose(tokens, seed), [], {}
        self.fields = {"model": model, "max_tokens": 1000}

    async def say(self, tokens=300):
        self.turns += 1
        self.messages.append({"role": "user", "content": prose(tokens, f"{self.seed}-{self.turns}")})
        if self.path == "/v1/messages":
            prompt = {"system": self.system, "messages": self.messages}
        else:
            prompt = {"messages": [{"role": "system", "content": self.system}, *self.messages]}
        response = await self.gateway.post(self.fields | prompt, self.path, self.headers)
        assert response.status_code == 200, response.text
        self.messages.append({"role": "assistant", "content": prose(tokens, f"{self.seed}+{self.turns}")})
        await self.gateway.settle()

    async def talk(self, turns):
        for _ in range(turns):
            await self.pause(20)
            await self.say()
        return self

    async def pause(self, seconds):
        await self.gateway.runtime.advance_to(self.gateway.runtime.clock.now() + seconds)

    async def stats(self):
        return (await self.gateway.http.get("/cache-stats.json")).json()

    async def latest(self):
        call = (await self.stats())["recent"][0]
        return call | call["record"]
