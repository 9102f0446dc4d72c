"""Storing and pricing usage."""
