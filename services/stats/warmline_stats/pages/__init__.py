"""Showing usage."""
