"""Requests, free of any wire format. Nothing here does I/O."""
