"""Whether a conversation gets a summary, and which one."""
