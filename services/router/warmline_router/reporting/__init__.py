"""What happened: usage, the log and metrics."""
