"""The titles that users give their conversations. They are the users' own words, so they are encrypted."""

from collections.abc import Callable

import msgspec

from warmline.errors import InvalidRequest
from warmline.runtime import Runtime
from warmline.storage.erasures import Scope
from warmline.storage.records import Records, records_table
from warmline_stats.usage.entries import as_name

_LONGEST_TITLE = 100
_DAY = 86_400

_titles = records_table("conversation_titles")


class Title(msgspec.Struct, frozen=True):
    session: str
    text: str


class Titles:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._lifetime = runtime, runtime.settings.stats.detail_days * _DAY
        self._records = Records(runtime, _titles, Title, limit=5000, parts_of=lambda title: [title.session])

    async def of(self, scope: Scope) -> Callable[[str, str], str]:
        """Finds a title by tenant and session. Another tenant's is never found, and one that is, lasts."""
        records, until = await self._records.of(scope.tenant), self._runtime.clock.now() + self._lifetime

        def find(tenant: str, session: str) -> str:
            key = self._key(scope.tenant, session)
            if tenant != as_name(scope.tenant) or (title := records.get(key)) is None:
                return ""
            if records.held[key].expires_at < until - _DAY:
                records.update(scope, key, lambda same: same, until)
            return title.text

        return find

    async def set(self, scope: Scope, session: str, text: str) -> None:
        if not session:
            raise InvalidRequest("session is required")
        if len(text := " ".join(text.split())) > _LONGEST_TITLE:
            raise InvalidRequest(f"a title has at most {_LONGEST_TITLE} characters")
        records, key = await self._records.of(scope.tenant), self._key(scope.tenant, session)
        if text:
            records.put(scope, key, Title(as_name(session), text), self._runtime.clock.now() + self._lifetime)
        else:
            records.delete(scope, key)
        await self._records.save()

    async def erase(self, tenant: str, session: str) -> int:
        return await self._records.erase(tenant, session)

    def _key(self, tenant: str, session: str) -> str:
        return self._runtime.vault.digest("conversation title", f"{tenant}\n{as_name(session)}").hex()[:32]
