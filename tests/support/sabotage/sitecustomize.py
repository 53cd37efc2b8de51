"""On the PYTHONPATH, makes a worker meet the fault that a model's name asks for."""

import ctypes
import itertools
import os
import sys
import time
from pathlib import Path

if {"gearsweep_workers.jobs.sandbox", "gearsweep_workers.jobs.steps"} <= set(sys.orig_argv):
    from gearsweep_workers.convert import checking, making

    converted = itertools.count(1)

    def make(model, real=making.make, **options):
        name, attempts = model.member.name, Path(os.environ["SABOTAGE_LOG"])
        is_first = name not in attempts.read_text().split()
        with attempts.open("a") as log:
            log.write(f"{name}\n")
        real(model, **options)
        if "segfault" in name or ("flaky" in name and is_first):
            ctypes.string_at(0)
        if "hang" in name or ("stall" in name and is_first):
            ctypes.PyDLL(None).sleep(600)  # In native code, holding the GIL.
        if os.environ.get("DOOMED") and next(converted) == 3:
            Path(os.environ["DOOMED"]).write_text(name)
            time.sleep(600)
        if "hog" in name:
            _hoard = [bytes([1]) * 10_000_000 for _ in range(100)]
            time.sleep(600)
        if "slow" in name:
            with model.log.stage("plan"):  # A model's time is that of its stages.
                time.sleep(2 if "slowest" in name else 0.1)

    def check_passed(row, required, real=checking.check_passed):
        """The first gear seems slow, and the others wait until two processes have one."""
        hands = Path(os.environ["HANDS"])
        if row.gear:
            is_first = not list(hands.iterdir())
            (hands / str(os.getpid())).touch()
            if "deserted" in row.model and is_first:
                os.kill(os.getpid(), 9)
        time.sleep(0.3 * (not row.gear))
        while row.gear and (len(list(hands.iterdir())) < 2 or "mired" in row.model):
            time.sleep(0.05)
        real(row, required)

    making.make = make
    if "HANDS" in os.environ:
        checking.check_passed = check_passed
