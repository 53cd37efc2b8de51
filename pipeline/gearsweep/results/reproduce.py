"""Spells the command that makes one model's rows again."""

import shlex
from dataclasses import asdict

from gearsweep.toml_text import toml_value
from gearsweep_workers.jobs.job import Job

_FLAGS = {
    *("input_shape", "input_format", "dynamic_batch_size", "dynamic_image_size", "dynamic_dims"),
    *("layout", "io_layout", "weights", "emit", "dump_level"),
}
_SWITCHES = {"merge": "--merge", "dump_stages": "--dump-stages", "verify": "--no-verify"}


def reproduce_command(name: str, job: Job) -> str:
    settings, member = job.settings_of(name), name.removeprefix(job.name)
    words = ["gearsweep", "convert", job.source + member, "--out", "gearsweep-repro"]
    chosen = settings.chosen | ({"compile": asdict(settings.compile)} if settings.compile else {})
    for key, value in chosen.items():
        if key in _SWITCHES:
            words.append(_SWITCHES[key])
        elif key in _FLAGS and str(value).isprintable():
            words += [f"--{key.replace('_', '-')}", str(value)]
        else:
            words += ["--set", f"{key} = {toml_value(value)}"]
    return shlex.join(words)
