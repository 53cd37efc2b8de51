"""Why a model or a gear failed."""

import math
from enum import StrEnum
from typing import Self


class ErrorKind(StrEnum):
    BAD_INPUT = "bad_input"
    UNSUPPORTED = "unsupported"
    INVALID_GEAR = "invalid_gear"
    MISMATCH = "mismatch"
    UNMET = "unmet_requirement"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    CRASH = "crash"
    COMPILER = "compiler"
    USER_PASS = "user_pass"
    INTERNAL = "internal"


class ModelError(Exception):
    """A failure with a known cause. The message names the cause and says what to do."""

    kind: ErrorKind
    stage: str | None = None
    """The stage to blame, if that is not the one that raised it."""
    tensor: str | None = None
    """The first tensor that cannot be made, where a cut before it might help."""
    reason: str | None = None
    """The cause and its mend in a few words, which are the same for every model that has it."""
    op: str | None = None
    """The type of the node to blame."""

    def at(self, tensor: str) -> Self:
        self.tensor = tensor
        return self


class BadInput(ModelError):
    """The file is damaged, incomplete or past a limit."""

    kind = ErrorKind.BAD_INPUT


class Unsupported(ModelError):
    """The file or the request is sound, but gearsweep cannot do it."""

    kind = ErrorKind.UNSUPPORTED


class InvalidGear(ModelError):
    """The model cannot have the shapes that were asked for."""

    kind = ErrorKind.INVALID_GEAR


class Mismatch(ModelError):
    """A gear does not compute what its source computes."""

    kind = ErrorKind.MISMATCH

    def __init__(self, message: str, max_error: float = math.inf, stage: str | None = None) -> None:
        super().__init__(message)
        self.max_error = max_error if math.isfinite(max_error) else None
        self.stage = stage


class Unmet(ModelError):
    """A gear is less than `require` asks."""

    kind = ErrorKind.UNMET


class PassFailed(ModelError):
    """A user's own pass raised, or returned what is not a gear."""

    kind = ErrorKind.USER_PASS
