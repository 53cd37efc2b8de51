"""The `gearsweep` command."""

from gearsweep.cli.commands import main

__all__ = ["main"]
