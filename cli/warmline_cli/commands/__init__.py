"""One module for each group of commands. `main` picks up every module's `COMMANDS`.

They import only click at the top, and the rest when they run, so that `--help` is instant.
"""
