"""The models in a file, once it has been fetched and unpacked."""

from dataclasses import dataclass
from pathlib import Path

from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.files.side_files import SideFiles


@dataclass(frozen=True)
class Member:
    """A model that is ready to be read."""

    name: str
    path: Path
    origin: str | None = None
    """Where its side files are, unless they were unpacked with it."""
    test_data: tuple[Path, ...] = ()
    stamp: str = ""
    """The state of its file before that was fetched or read."""

    def side_files(self) -> SideFiles:
        return SideFiles(self.path.parent, self.origin)


Contents = dict[str, Member | BadInput]
"""Each model of a file by its name, or why it could not be unpacked."""
