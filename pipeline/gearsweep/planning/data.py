"""What the driver knows of users' data: that it is there and sound, and whether it has changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import xxhash

from gearsweep.common.errors import UsageError
from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.contract.job import Job
from gearsweep_workers.files import stores
from gearsweep_workers.files.data_files import check_sound, list_data
from gearsweep_workers.files.stores import FileStat


def find_data(location: str) -> dict[str, FileStat]:
    with _refusing(location):
        return list_data(location)


def check_data(jobs: Iterable[Job]) -> None:
    """Check the framing of what lies on this machine. A worker finds any other fault."""
    for location in sorted({location for job in jobs for location in job.data}):
        with _refusing(location):
            for path in () if stores.is_remote(location) else list_data(location):
                check_sound(path)


def stamp_of(files: Mapping[str, FileStat]) -> str:
    """Return a stamp for many files. As for one, an empty stamp vouches for nothing."""
    stamps = sorted((location, stat.stamp) for location, stat in files.items())
    is_settled = all(stamp for _, stamp in stamps)
    return xxhash.xxh3_64_hexdigest(ascii(stamps).encode()) if is_settled else ""


def joined_stamp(own: str, others: Sequence[str]) -> str:
    if own == stores.MISSING:
        return own
    return " ".join([own, *others]) if own and all(others) else ""


@contextmanager
def _refusing(location: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise UsageError(str(error)) from None
    except (OSError, ImportError, ValueError) as error:
        raise UsageError(f"cannot read the data at {location}: {error}") from None
