"""Text that the gateway adds to a request."""
