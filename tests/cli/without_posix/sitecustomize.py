"""Takes from a process what Windows lacks, and has the server choose as it would there."""

import os
import signal
import sys
from types import SimpleNamespace

sys.modules.update(dict.fromkeys(["uvloop", "fcntl", "resource"]))
del signal.SIGHUP, signal.pthread_sigmask, os.fork, os.setpgrp

from warmline_cli.serving import process, signals  # noqa: E402

process.sys = signals.sys = SimpleNamespace(platform="win32", modules=sys.modules)
