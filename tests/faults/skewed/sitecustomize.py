"""Stands in for setting the system's clock: a process that loads this is off by what a file says."""

import os
import time
from pathlib import Path

_real_time, _offset = time.time, Path(os.environ["CLOCK_OFFSET_FILE"])
time.time = lambda: _real_time() + float(_offset.read_text())
