"""Moves the system text that keeps changing behind the history. Plain text in, plain text out."""
