"""`[cluster]`: where the other services are, when each runs on its own."""

from warmline.settings.base import Section


class ClusterSettings(Section):
    assembler: str = "127.0.0.1:8792"
    summarizer: str = "127.0.0.1:8793"
    stats: str = "127.0.0.1:8794"
    answers: str = "127.0.0.1:8795"
