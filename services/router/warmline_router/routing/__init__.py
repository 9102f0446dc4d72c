"""Which upstream is next, and with which limits."""
