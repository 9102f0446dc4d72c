"""Where requests go, and the client that sends them."""
