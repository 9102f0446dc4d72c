"""`warmline doctor`: checks the configuration, and finds out what an upstream's cache really does."""
