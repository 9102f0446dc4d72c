"""What the other services add to a request: BP2 and BP3, and the layout."""
