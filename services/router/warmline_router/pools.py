"""Which member of a pool serves a request."""

from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from warmline.hosts import Target


def pick(pool: Sequence[Target], tenant: str, session: str = "") -> Target:
    """By rendezvous hashing, so the choice outlasts any cache entry and is the same on every replica.

    A relay is chosen by tenant, whose conversations share a prefix; a self-hosted server by conversation.
    """
    if len(pool) == 1:
        return pool[0]
    owner = f"{tenant}\n{session}" if pool[0].self_hosted else tenant
    return max(pool, key=lambda member: xxh3_64_intdigest(f"{member.host.name}\n{owner}".encode()))
