"""Chat, spoken to an upstream that takes Messages."""
