"""Whole-process measurements."""

import sys
import tempfile
import time
from contextlib import suppress
from typing import NamedTuple

import psutil

GEARSWEEP = (sys.executable, "-m", "gearsweep")


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    """Of the process that was started, without its children."""


def timed(*command: object, accepted: tuple[int, ...] = (0,)) -> Cost:
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode not in accepted:
            log.seek(0)
            sys.exit(f"{' '.join(map(str, command))} failed:\n{log.read()[-2000:]}")
    return Cost(seconds, peak)
