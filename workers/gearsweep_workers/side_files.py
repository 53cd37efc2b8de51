"""The files that a model names and that lie beside it, such as external weights."""

from pathlib import Path, PurePosixPath

from gearsweep_workers.errors import BadInput


class SideFiles:
    """Finds a model's side files inside its folder, and remembers which ones were asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.used: dict[str, Path] = {}

    def locate(self, location: str) -> Path:
        """Return the local path of a file, given its location as the model spells it."""
        if location not in self.used:
            relative = PurePosixPath(location)
            if relative.is_absolute() or ".." in relative.parts:
                raise BadInput(f"external data {location!r} lies outside the model's folder")
            path = self.folder / relative
            if not path.is_file():
                raise BadInput(f"external data {location!r} is missing: put it beside the model")
            self.used[location] = path
        return self.used[location]
