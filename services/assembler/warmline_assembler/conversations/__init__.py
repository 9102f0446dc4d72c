"""Recognising a conversation, and what is remembered of it."""
