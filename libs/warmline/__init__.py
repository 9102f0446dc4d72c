"""What the services share. Importing it, or the stubs in `v1`, loads no server code."""
