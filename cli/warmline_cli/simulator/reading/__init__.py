"""Reads each API's requests into prompts, and refuses those that the provider would."""
