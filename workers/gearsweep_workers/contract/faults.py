"""Failures that come from the machine and not from reading the model, and so may pass."""

import errno

from gearsweep_workers.contract.errors import ErrorKind, ModelError


class Fault(ModelError):
    """The next sweep into the same folder tries this model again."""

    attempts = 1
    """How often this sweep tries."""


class Crashed(Fault):
    kind = ErrorKind.CRASH
    attempts = 3


class Lost(Crashed):
    """Its process was killed or stopped from outside, which says nothing of the work."""


class TimedOut(Fault):
    kind = ErrorKind.TIMEOUT


class OutOfMemory(Fault):
    kind = ErrorKind.OUT_OF_MEMORY


class Crowded(Fault):
    """Something ran out that all models share, so this one gets another try by itself."""


class MachineOutOfMemory(Crowded):
    kind = ErrorKind.OUT_OF_MEMORY


class DiskFull(Crowded):
    kind = ErrorKind.CRASH


class Unreachable(Fault):
    """The source is not there to be read, at least from this machine."""

    kind = ErrorKind.BAD_INPUT


class DownloadFailed(Unreachable):
    kind = ErrorKind.CRASH
    attempts = 3


class InTheWay(Fault):
    """A file of the user's lies where an output belongs."""

    kind = ErrorKind.BAD_INPUT


class Cancelled(BaseException):
    """The sweep is stopping."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def as_model_error(error: Exception) -> ModelError:
    match error:
        case ModelError():
            return error
        case MemoryError():
            return OutOfMemory("memory ran out: ask for smaller gears, or use a larger machine")
        case OSError() if is_disk_full(error):
            return DiskFull(f"the disk is full ({error.strerror}): free some space and run again")
        case OSError():
            return Crashed(f"a file could not be read or written: {error}")
    bug = ModelError(
        f"{type(error).__name__}: {error}. This is a bug in gearsweep: please report it"
    )
    bug.kind = ErrorKind.INTERNAL
    return bug
