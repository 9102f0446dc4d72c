"""Turns a request into a block layout. `planner.py` shows the whole decision."""
