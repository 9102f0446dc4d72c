"""Buying cache: where markers go, and for how long."""
