"""Showing values from the tables to people."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Return one line in which control characters, which a terminal would obey, are spelled out."""
    if text.isprintable():
        return text
    line = " ".join(text.split("\n"))
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def bytes_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} TB"
