"""Noticing soon that a weight has turned NaN or infinite, within a small share of each step's time.

A NaN in the loss reaches almost every weight in one update, so each step looks at a few, in turns that follow from what
each costs. That is only for speed. What keeps NaN out of snapshots and checkpoints is that each is checked whole.
"""

import heapq
import logging
import math
import time
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.adapters.handles import read_replica
from shardpoint.format.dtypes import all_finite, is_real, raw_bytes
from shardpoint.format.placement import REPLICATED
from shardpoint.objects.resources import Variable
from shardpoint.objects.tensors import is_on_host
from shardpoint.objects.walk import ObjectGraph, walk

logger = logging.getLogger("shardpoint")

_TIME_SHARE = 0.005
_FREE_SECONDS = 50e-6  # of each step, however short
_SAMPLE = 4096  # elements at the start of a large weight, which get turns of their own
_TURN = 1 << 20  # elements, at the most


@dataclass
class _Check:
    name: str
    variable: Variable
    most: int | None  # elements
    finite_step: int
    seconds: float = math.inf  # of a turn
    start: int = 0  # the element at which the next turn begins
    began: int = 0  # the step of the turn that began at the first

    def passes(self, step: int) -> bool:
        is_finite = self._is_finite(slice(self.most))
        self.finite_step = step if is_finite else self.finite_step
        return is_finite

    def passes_turn(self, step: int) -> bool:
        """A turn looks at a part of a very large weight, so that no step pays for the whole of a table."""
        size = self.most or max(part.slice.size for part in self.variable.parts)
        began, self.began = time.perf_counter(), self.began if self.start else step
        is_finite = self._is_finite(slice(self.start, stop := min(self.start + _TURN, size)))
        if not self.start or stop < size:  # The last part may be short.
            self.seconds = min(self.seconds, time.perf_counter() - began)
        self.start = stop % max(size, 1)
        if is_finite and not self.start:
            self.finite_step = max(self.finite_step, self.began)
        return is_finite

    def _is_finite(self, elements: slice) -> bool:
        return all(_is_finite(read_replica(part.replicas[0]), elements) for part in self.variable.parts)


def _is_finite(tensor: tf.Tensor, elements: slice) -> bool:
    if is_on_host(tensor):
        return all_finite(raw_bytes(private.host_view(tensor).reshape(-1)[elements]), tensor.dtype.name)
    with tf.device(tensor.device):
        is_whole = not elements.start and (elements.stop is None or elements.stop >= tensor.shape.num_elements())
        values = tensor if is_whole else tf.reshape(tensor, [-1])[elements]
        # A sum needs no memory, but one of finite numbers may overflow.
        return bool(np.isfinite(private.host_view(tf.reduce_sum(values))) or tf.reduce_all(tf.math.is_finite(values)))


def _has_nan(variable: Variable) -> bool:
    return any(np.isnan(private.host_view(read_replica(part.replicas[0]))).any() for part in variable.parts)


def _identity(variable: Variable) -> int:
    return id(variable.parts[0].replicas[0])


class NanCheck:
    """It watches trainable weights and optimizers' slots. One that is not finite to begin with is left alone."""

    def __init__(self, root: object, is_on: bool) -> None:
        self._suspects = range(0)
        self._root, self._is_on = root, is_on
        self._checks: dict[int, list[_Check]] = {}  # by variable: of all of it, and perhaps of a sample
        self._left_alone: dict[int, Variable] = {}
        self._turns: list[tuple[int, int, _Check]] = []  # a heap, by the step that each is due
        self._all_finite_step = 0

    def suspect(self, steps: range) -> None:
        """Has every weight checked after each of these steps."""
        self._suspects = steps

    def begin(self, step: int) -> None:
        if self._is_on:
            self._all_finite_step = step
            self.follow(walk(self._root), step, has_stepped=False)

    def follow(self, live: ObjectGraph, step: int, has_stepped: bool = True) -> None:
        """Takes in new variables. Of those that a step has made, only one that no optimizer has may be infinite."""
        if not self._is_on:
            return
        before, self._checks, updated = self._checks, {}, live.graph.updated_by_optimizers()
        for node, variable in live.variables().items():
            if not (variable.learns and is_real(variable.dtype) and variable.parts):
                continue
            if (identity := _identity(variable)) in before:
                self._checks[identity] = before[identity]
            elif identity not in self._left_alone:
                check = _Check(live.label(node), variable, None, self._all_finite_step)
                self._add(check, step, has_stepped, node in updated)
        if self._checks.keys() != before.keys():
            checks = (check for of_one in self._checks.values() for check in of_one)
            self._turns = [(step, number, check) for number, check in enumerate(checks)]

    def _add(self, check: _Check, step: int, has_stepped: bool, is_updated: bool) -> None:
        variable = check.variable
        is_finite = check.passes(step)
        has_nan = not is_finite and _has_nan(variable)
        if is_finite or (has_stepped and (has_nan or is_updated)):
            samples = [_Check(check.name, variable, _SAMPLE, step)] * (math.prod(variable.shape) > 8 * _SAMPLE)
            self._checks[_identity(variable)] = [check, *samples]
            return
        self._left_alone[_identity(variable)] = variable
        if has_nan:
            logger.warning(
                "%s holds NaN before the loop has begun, so recovery.on_nan does not apply to it", check.name
            )
        elif has_stepped:
            logger.warning(
                "%s is infinite after the step that made it, so recovery.on_nan does not apply to it. If it is no "
                "weight, give it trainable=False",
                check.name,
            )

    def watches(self, variable: Variable) -> bool:
        return _identity(variable) in self._checks

    def check(self, step: int, step_seconds: float) -> str | None:
        """Checks some weights after a step, and gives the name of one that is not finite."""
        if step in self._suspects:
            return self.check_all(step)
        turns, budget = self._turns, _FREE_SECONDS + _TIME_SHARE * step_seconds
        while turns and turns[0][0] <= step:
            _, number, check = turns[0]
            if not check.passes_turn(step):
                return self.check_all(step)
            period = max(math.ceil(check.seconds * len(turns) / budget), 1)
            heapq.heapreplace(turns, (step + 1 + (number - step - 1) % period, number, check))  # spread over the period
        return None

    def check_all(self, step: int) -> str | None:
        """A model's weight is named before a slot, which the walk may have met first."""
        not_finite = [whole for whole, *_ in self._checks.values() if not whole.passes(step)]
        if not not_finite:
            self._all_finite_step = step
            return None
        return min(not_finite, key=lambda check: not check.variable.parts[0].replicas[0].trainable).name

    def finite_step(self) -> int:
        """Gives the last step after which all is known to have been finite. Other workers check in other turns."""
        wholes = [whole for whole, *_ in self._checks.values()]
        if any(check.variable.placement != REPLICATED for check in wholes):
            return self._all_finite_step
        return min((check.finite_step for check in wholes), default=self._all_finite_step)
