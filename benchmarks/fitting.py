"""What a step of run.fit costs, beside plain Keras and tf-keras."""

import subprocess
import tempfile
from statistics import median
from typing import Any

from benchmarks.clusters import command, notes
from benchmarks.table import Targets, show, spread

_CLASSIFIERS = (
    ("A small classifier on 1 worker, beside `model.fit`", 1, {"width": 256, "batch": 64, "steps": 150}, 1.15),
    ("A large one", 1, {"width": 1024, "batch": 512, "steps": 10}, 1.03),
    ("A classifier on 2 workers, beside tf-keras's `fit`", 2, {"width": 512, "batch": 256, "steps": 20}, 1.0),
)


def _run(function: str, workers: int, **params: Any) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as out:
        settings = {"workers": {"count": workers}, "checkpoint": {"url": f"{out}/run"}, "recovery": {"standby": False}}
        arguments = command(out, f"benchmarks.fit_programs:{function}", params, **settings)
        subprocess.run(arguments, check=True, stdout=subprocess.DEVNULL)
        return notes(out)


def fitting(targets: Targets) -> None:
    cases = [(name, _run("classifying", workers, **params)[0], most) for name, workers, params, most in _CLASSIFIERS]
    cases.append(
        ("A contrastive loss on 4 workers, in one's processor time, beside `model.fit`", *_run("contrasting", 4), 0.4)
    )
    rows = [
        [name, *(spread([1000 * one for one in found[side]]) for side in ("ours", "theirs"))]
        for name, found, _ in cases
    ]
    show(["A step, in ms", "`run.fit`", "The peer"], *rows)
    for name, found, most in cases:
        targets.add(name, median(found["ours"]) / median(found["theirs"]), most)
    own, stock = (max(one["peak"] for one in _run("modelling_language", 2, own_step=own)) for own in (True, False))
    print(f"\nA language model's worker peaks at {own:,.0f} MB with its own step, and {stock:,.0f} MB with Keras's.")
    targets.add("A worker's peak memory with a language model's own step, over that with Keras's", own / stock, 1.1)
