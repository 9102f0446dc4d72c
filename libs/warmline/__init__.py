"""What the services share. Importing it, or the stubs in `v1`, loads no server code."""

# Installed, `warmline/v1` belongs to warmline-client, which may be absent or of another version.
# So the full wheel keeps its own `v1` next door, in the folder where type checkers also look.
__path__.insert(0, f"{__path__[0]}-stubs")
