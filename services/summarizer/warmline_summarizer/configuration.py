"""What `[summaries]` and `[daily]` name, resolved without calling anything. A mistake is `Misconfigured`."""

from warmline.errors import Misconfigured
from warmline.settings import Settings
from warmline.settings.summaries import DigestSettings
from warmline.upstreams.resolving import Upstreams
from warmline_summarizer.daily.schedule import Schedule
from warmline_summarizer.writing.model import Endpoint


def check(settings: Settings) -> None:
    """Raises what would stop the summarizer from starting."""
    summary_endpoint(settings)
    if settings.daily.digest:
        digest_endpoint(settings.daily.digest, settings)
    if settings.daily.has_sources:
        Schedule(settings.daily.schedule, settings.daily.time_zone)


def summary_endpoint(settings: Settings) -> Endpoint | None:
    """`None` where each conversation's own upstream writes its summary."""
    if not (upstream := settings.summaries.upstream):
        return None
    if not (model := settings.summaries.model):
        raise Misconfigured("summaries.upstream: set `summaries.model` as well")
    return Endpoint.configured("summaries.upstream", upstream, model, Upstreams(settings))


def digest_endpoint(digest: DigestSettings, settings: Settings) -> Endpoint:
    if not (settings.daily.files or settings.daily.urls):
        raise Misconfigured("daily.digest: there are no `files` or `urls` to digest")
    return Endpoint.configured("daily.digest.upstream", digest.upstream, digest.model, Upstreams(settings))
