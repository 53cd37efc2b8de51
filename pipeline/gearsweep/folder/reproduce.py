"""Spells the command that makes one model's rows again."""

import os
import shlex
from dataclasses import asdict

from gearsweep.common.toml_text import toml_value
from gearsweep_workers.contract.job import Job
from gearsweep_workers.contract.settings import FLAGS, Settings


def reproduce_command(name: str, job: Job, dim_names: list[str]) -> str:
    settings, member = job.settings_of(name), name.removeprefix(job.name)
    words = ["gearsweep", "convert", job.source + member, "--out", "gearsweep-repro"]
    chosen = settings.chosen | ({"compile": asdict(settings.compile)} if settings.compile else {})
    limits = {"timeout": settings.timeout, "memory": settings.memory}
    chosen |= {key: value for key, value in limits.items() if value != getattr(Settings, key)}
    # `convert` takes a dim that only other models of the zoo have for a misspelt one.
    if own := {dim: sizes for dim, sizes in settings.options.dim.items() if dim in dim_names}:
        chosen["dim"] = own
    if traffic := settings.options.traffic:
        chosen["traffic"] = traffic.location
    for key, value in chosen.items():
        flag, texts = key.replace("_", "-"), value if isinstance(value, list) else [value]
        if key in FLAGS and isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif key in FLAGS and not isinstance(value, dict) and str(value).isprintable():
            words += [word for text in texts for word in (f"--{flag}", str(text))]
        else:
            words += ["--set", f"{key} = {toml_value(value)}"]
    return " ".join(map(_quoted, [*words, "--force"]))


def _quoted(word: str) -> str:
    """Quote for a shell, spelling out as `$'\\x0a'` what would not survive a copy and paste."""
    if word.isprintable():
        return shlex.quote(word)
    plain = {char: char for char in word if char.isprintable() and char not in "\\'"}
    spelled = (plain.get(c) or "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)) for c in word)
    return f"$'{''.join(spelled)}'"
