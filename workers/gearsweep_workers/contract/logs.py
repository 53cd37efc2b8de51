"""Reading what another program printed."""

import os
import re
from itertools import chain
from typing import IO

_MOST_BYTES = 4 << 20
"""Of a log's start, and again of its end."""
_EXCERPT_CHARACTERS = 4000
_ATC_CODE = re.compile(r"\bE[A-Z]?\d{4,5}\b")
_COLOURS = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_EXCEPTION = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)+")
_COMPLAINT = re.compile(
    r"\[E\]|error|fatal|fail|assert|exception|abort|invalid|cannot|can't"
    r"|unsupported|not (?:yet )?(?:supported|implemented)|no conversion rule",
    re.IGNORECASE,
)
# These say that something went wrong, or where, but not what.
_HOLLOW = re.compile(
    r"\bwarn|\[W\]|\[INFO\]|\b0 errors|(?:check|see) the (?:\w+ )?log|&&&& FAILED"
    r"|(?:exception from|failed at) \S+:\d+:?$|conversion failed|check '.*' failed|inner error!?$"
    r"|\wWarning: ",
    re.IGNORECASE,
)


def cause_line(log: str) -> str:
    """Return the line that best says why a program failed: its first complaint, else its last."""
    # Only what a Python program raised last has stopped it.
    parts = _EXCEPTION.split(_COLOURS.sub("", log))
    lines = [line.strip() for line in parts[-1].splitlines() if line.strip()]
    telling = [line for line in lines if not _HOLLOW.search(line)]
    complaints = telling if len(parts) > 1 else filter(_COMPLAINT.search, telling)
    # ATC's own summary has a code, and follows what its parts have logged. So may "Inner Error".
    coded = (at for at, line in enumerate(lines) if _ATC_CODE.search(line))
    summary = (line for line in lines[next(coded, len(lines)) :] if not _HOLLOW.search(line))
    return next(chain(summary, complaints, telling[-1:], lines[-1:]), "")


def excerpt(log: str, whole: str, *, has_failed: bool) -> str:
    """Return a log's end, and the part with the cause of a failure, with a mark at each cut."""
    gap, half = (
        f"[… cut: the whole log is {whole} in the model's folder …]\n",
        _EXCERPT_CHARACTERS // 2,
    )
    if len(log) <= _EXCERPT_CHARACTERS:
        return log
    cause = log.find(cause_line(log)) if has_failed else len(log)
    if cause >= len(log) - _EXCERPT_CHARACTERS:
        return gap + log[-_EXCERPT_CHARACTERS:]
    return f"{gap * bool(cause)}{log[cause : cause + half].rstrip()}\n{gap}{log[-half:]}"


def read_log(log: IO[bytes]) -> str:
    size = log.seek(0, os.SEEK_END)
    log.seek(0)
    start = log.read(_MOST_BYTES)
    log.seek(max(len(start), size - _MOST_BYTES))
    return _COLOURS.sub("", (start + log.read()).decode(errors="replace"))
