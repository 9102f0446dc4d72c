"""Putting a request's text in order."""
