"""BP2: the daily content, its file and its schedule."""
