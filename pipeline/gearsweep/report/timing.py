"""When each worker was busy with each model, and what was done in an earlier run than the rest."""

from collections import defaultdict
from typing import Any

from gearsweep.results.tables import Sweep

_PAUSE_SECONDS = 0.25
"""A shorter gap between two stages is the work that lies between them."""


def spans_and_kept(sweep: Sweep) -> dict[str, Any]:
    """A span is a model, a worker, a start and a length. An older sweep has one for each model."""
    models = sweep.stored["models"].rows("model", "worker", "started", "seconds")
    whole = {name: span for name, *span in models}
    timed: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)
    kept = []
    columns = "model", "gear", "stage", "worker", "started", "seconds"
    for model, gear, stage, worker, started, seconds in sweep.stored["stages"].rows(*columns):
        if started and worker:
            timed[model, worker].append((started, started + seconds))
            is_keepable = gear is not None and stage.startswith(("verify", "compile"))
            if is_keepable and started < whole[model][1]:
                kept.append((model, gear, "verdict" if stage == "verify" else "artifact"))
    spans: list[list[Any]] = []
    for (model, worker), stages in timed.items():
        whole.pop(model, None)
        end = 0.0
        for start, stop in sorted(stages):
            if start > end + _PAUSE_SECONDS:
                spans.append([model, worker, start, 0])
            end = max(end, stop)
            spans[-1][3] = end - spans[-1][2]
    spans += ([name, *span] for name, span in whole.items() if all(span))
    return {"spans": [[*s[:2], round(s[2], 3), round(s[3], 4)] for s in spans], "kept": kept}
