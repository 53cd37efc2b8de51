"""Runs the command so that it is stopped, or finds the disk full, at a chosen write."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from unittest import mock

import psutil
from moto.server import DomainDispatcherApplication

from gearsweep.cli.commands import main
from support.zoos import start, survivors, wait_until

FULL = "a full disk"
MISHAPS = (signal.SIGKILL, signal.SIGTERM, FULL)
_NEED_ROOM = {"open", "os.mkdir", "os.link"}
_WRITES = _NEED_ROOM | {"os.rename", "os.remove", "os.rmdir"}


def on_disk(mishap, writes, out, arguments):
    """Return the exit status. A fork starts at once, and inherits `in_process`."""
    count = itertools.count(writes, -1)

    def audit(event, details):
        if event not in _WRITES or not str(details[0]).startswith(str(out)):
            return
        if event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR):
            return
        left = next(count)
        if mishap == FULL:
            if left <= 0 and event in _NEED_ROOM:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        elif left == 0:
            signal.raise_signal(mishap)

    def command():
        sys.argv = ["gearsweep", *map(str, arguments)]
        sys.addaudithook(audit)
        try:
            main()
        except Exception as error:  # A traceback must not pass for status 1.
            sys.excepthook(type(error), error, error.__traceback__)
            sys.exit(os.EX_SOFTWARE)

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    process.join(120)
    status = process.exitcode
    process.kill()
    assert status not in (None, os.EX_SOFTWARE)
    return status


def strike(chance, is_target, is_over, strikes=2):
    """Kill or stop processes of this test at random moments, and return what was done."""
    done = []
    while len(done) < strikes and not is_over():
        time.sleep(chance.uniform(0, 0.7))
        if targets := [each for each in survivors() if is_target(each)]:
            target, blow = chance.choice(targets), chance.choice((signal.SIGKILL, signal.SIGSTOP))
            with suppress(psutil.NoSuchProcess):
                target.send_signal(blow)
                done.append((blow.name, target.info["cmdline"]))
    return done


def in_store(mishap, writes, arguments):
    """Return the exit status of the real command, with its real workers."""
    count = itertools.count(writes, -1)
    serve = DomainDispatcherApplication.__call__

    def answer(application, request, respond):
        method = request["REQUEST_METHOD"]
        if method not in ("GET", "HEAD"):
            left = next(count)
            if mishap == FULL:
                if left <= 0 and method == "PUT":
                    respond("403 Forbidden", [("Content-Type", "application/xml")])
                    return [b"<Error><Code>QuotaExceeded</Code><Message>Full</Message></Error>"]
            elif left == 0:
                driver.send_signal(mishap)
        return serve(application, request, respond)

    with mock.patch.object(DomainDispatcherApplication, "__call__", answer):
        driver = start(*arguments)
        said, _ = driver.communicate(timeout=120)
        wait_until(lambda: not survivors())
    assert "Traceback" not in said, said
    return driver.returncode
