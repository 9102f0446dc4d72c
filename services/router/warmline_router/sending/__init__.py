"""One call to an upstream."""
