"""`[cluster]`: where the other services are, when each runs on its own, and how a process stops."""

from pydantic import HttpUrl, NonNegativeFloat, PositiveFloat

from warmline.settings.base import ExistingFile, SectionWithTls


class ClusterSettings(SectionWithTls):
    assembler: str = "127.0.0.1:8792"
    """Its address. A name with several addresses is balanced across them."""
    summarizer: str = "127.0.0.1:8793"
    """Likewise."""
    stats: str = "127.0.0.1:8794"
    """Likewise."""
    answers: str = "127.0.0.1:8795"
    """Likewise."""
    deadline_seconds: PositiveFloat = 2.0
    """For a call to a service on a request's path, plus a second for each 2 MB of body."""

    tls_ca: ExistingFile | None = None
    """The router trusts it; a service demands certificates signed by it."""

    traces_endpoint: HttpUrl | None = None
    """An OpenTelemetry collector's OTLP/gRPC address."""

    drain_seconds: NonNegativeFloat = 0.0
    """After SIGTERM, how long to listen while unready, so that balancers notice."""
    grace_seconds: NonNegativeFloat = 600.0
    """How long open calls then have to finish."""

    @property
    def uses_tls(self) -> bool:
        return bool(self.tls_ca or self.tls_cert)
