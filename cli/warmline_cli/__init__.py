"""The `warmline` command: wiring, demo, replay and the simulated provider."""
