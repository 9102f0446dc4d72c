"""Producing one summary."""
