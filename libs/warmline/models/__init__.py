"""Facts about models: how their caches behave, and what their tokens cost."""
