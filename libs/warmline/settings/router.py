"""`[router]`: limits and timeouts of the front door."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from warmline.settings.base import Section


class RouterSettings(Section):
    daily_budget_usd: NonNegativeFloat = 5.0  # A tenant's allowance for pings and idle summaries.
    held_megabytes: NonNegativeInt = 48  # Requests that wait in memory for a ping or an idle summary.
    spool_megabytes: NonNegativeInt = 256  # Usage that waits on disk while stats is away.
    record_megabytes: PositiveInt = 1024  # The size at which a recorded trace stops growing.
    fan_out_seconds: NonNegativeFloat = 4.0  # The longest wait for another request that writes the prefix.
    upstream_timeout_seconds: PositiveFloat = 600.0  # The longest silence, from an upstream or a client.
    allowed_origins: tuple[str, ...] = ()  # Web pages that may call the gateway; wildcards work.
    allowed_hosts: tuple[str, ...] = ()  # Names, besides loopback's, under which a keyless gateway answers.
