"""A run's progress: a bar on a terminal, and plain lines elsewhere."""

import functools
import math
import sys
import time
from collections.abc import Callable
from typing import Self

from rich import progress
from rich.console import Console

from shardpoint_orchestrator.config.secrets import redactor
from shardpoint_orchestrator.output import complain, is_backed_up, later, printable, record, say

OnLog = Callable[[int, dict[str, float]], object]

_LINE_SECONDS = 5.0
_SHOWN_METRICS = 4


class Display:
    def __init__(self, total: int | None, has_bar: bool = True) -> None:
        self._total, self._of_total = total, f"/{total}" if total else ""
        self._metrics: dict[str, float] = {}
        self._step, self._saved = 0, "none"
        self._line_at = -math.inf
        self._left_out = 0
        columns = (
            progress.TextColumn("step {task.completed}" + self._of_total),
            progress.BarColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeRemainingColumn(),
        )
        self._bar = (
            progress.Progress(*columns, console=Console(), refresh_per_second=4)
            if has_bar and sys.stdout.isatty()
            else None
        )
        self._task = self._bar.add_task("starting", total=total) if self._bar else progress.TaskID(0)

    def __enter__(self) -> Self:
        if self._bar:
            later(self._bar.start)
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar:
            later(self._bar.stop)

    def relay(self, text: str, to_stderr: bool) -> None:
        if is_backed_up():
            self._left_out += 1
            return
        if self._left_out:
            complain(f"warning: {self._left_out:,} printed lines were left out, as the output took them too slowly")
            self._left_out = 0
        later(lambda: print(redactor.text(text), file=sys.stderr if to_stderr else sys.stdout, flush=True))

    def restart(self, step: int, saved: bool) -> None:
        self._step, self._line_at = step, -math.inf
        self._saved = str(step) if saved else self._saved
        if self._bar:
            later(functools.partial(self._bar.reset, self._task, completed=step))

    def step(self, step: int, metrics: dict[str, float]) -> None:
        self._step = step
        self._metrics.update(metrics)
        if step == self._total or time.monotonic() - self._line_at >= _LINE_SECONDS:
            self._line_at = time.monotonic()
            self._say(f"step {step}{self._of_total}  {self._figures(self._metrics)}")
        if self._bar:
            self._redraw()

    def checkpoint(self, step: int, metrics: dict[str, float], detail: str) -> None:
        self._saved = str(step)
        self._say(f"Saved step {step} ({detail})  {self._figures(metrics)}")
        if self._bar:
            self._redraw()

    def _say(self, text: str) -> None:
        (record if self._bar else say)(text.rstrip())

    def _redraw(self) -> None:
        assert self._bar is not None
        text = printable(f"{self._figures(self._metrics)}  last checkpoint: {self._saved}")
        if not is_backed_up():
            later(functools.partial(self._bar.update, self._task, completed=self._step, description=text))

    def _figures(self, metrics: dict[str, float]) -> str:
        names = sorted(metrics, key=lambda name: (name != "loss", not name.startswith("val")))[:_SHOWN_METRICS]
        return "  ".join(f"{name} {metrics[name]:.4f}" for name in names)
