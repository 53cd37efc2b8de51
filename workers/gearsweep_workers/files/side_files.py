"""The files that a model names and that lie beside it, such as external weights."""

import os
from pathlib import Path, PurePosixPath

from gearsweep_workers.contract.errors import BadInput
from gearsweep_workers.files import stores


class SideFiles:
    """Finds a model's side files inside its folder, and remembers which ones were asked for.

    `origin` is where the model came from. If that is not in `folder`, because the model was
    downloaded or decompressed, side files are brought from beside it when they are first needed.
    """

    def __init__(self, folder: Path, origin: str | None = None) -> None:
        self.folder = folder
        self.used: dict[str, Path] = {}
        self.stamps: dict[str, str] = {}
        """The state of each file that was asked for, found or not, before it was read."""
        self._origin = origin
        self.home = stores.parent(origin) if origin else str(folder.absolute())

    def locate(self, location: str) -> Path:
        """Return the local path of a file, given its location as the model spells it."""
        if location not in self.used:
            self.used[location] = self._find(location)
        return self.used[location]

    def _find(self, location: str) -> Path:
        relative = PurePosixPath(location)
        if relative.is_absolute() or ".." in relative.parts or "\0" in location:
            raise BadInput(f"external data {location!r} lies outside the model's folder")
        source = f"{self.home}/{relative}"
        self.stamps[str(relative)] = stamp = stores.stamp(source)
        if stamp == stores.MISSING:
            raise BadInput(f"external data {location!r} is missing: put it beside the model")
        if not stores.is_remote(source) and not self._holds(Path(source).resolve()):
            raise BadInput(
                f"external data {location!r} is a link that leaves the model's folder: "
                "put the file itself beside the model"
            )
        path = (self.folder / relative).absolute()
        if path != Path(source) and not path.exists():
            stores.download(source, path)
        return path

    def _holds(self, target: Path) -> bool:
        """Say whether a resolved path is one that this model may read."""
        home = Path(self.home).resolve()
        roots = [home]
        if self._origin:  # A model that is itself a link has its side files where it really is.
            roots.append(Path(os.path.realpath(self._origin)).parent)
        for folder in home.parents:  # The Hugging Face cache: REPO/snapshots/REVISION/FILE.
            if folder.name == "snapshots" and "--" in folder.parent.name:
                roots += [folder.parent / "blobs", folder.parent.parent / "blobs"]
        return any(target.is_relative_to(root) for root in roots)
