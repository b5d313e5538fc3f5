"""All variables of the strategy, tracked or not. Workers that did not start together must have the same ones."""

import gc
import itertools
import weakref

import tensorflow as tf

from shardpoint.adapters import private
from shardpoint.adapters.patches import Function, Patch, Scope
from shardpoint.loop.seeds import GlobalStreams
from shardpoint.loop.writes import held_by, is_total, print_of
from shardpoint.objects.walk import ObjectGraph

SCRATCH = "shardpoint_"  # begins the name of a variable of ours that holds no state, and may differ by replica


class StrategyVariables:
    def __init__(self, strategy: tf.distribute.Strategy, streams: GlobalStreams) -> None:
        self._strategy, self._streams, self._numbers = strategy, streams, itertools.count()
        self._made = weakref.WeakValueDictionary[int, tf.Variable]()
        self._late_from: int | None = None

    def installed(self) -> Scope:
        def wrap(stock: Function) -> object:
            def make(*args: object, **kwargs: object) -> tf.Variable:
                variable = stock(*args, **kwargs)
                if not str(kwargs.get("name")).startswith(SCRATCH):
                    self._made[next(self._numbers)] = variable
                return variable

            return make

        return Patch.MAKE_VARIABLE.wrapped(wrap, on=self._strategy.extended)

    def note_first_step(self) -> None:
        if self._late_from is None:
            self._late_from = next(self._numbers)

    def made_late(self) -> str | None:
        """Names one that was made after the first step. A newcomer would make it at another step, and alone."""
        for collects in (False, True):
            if collects:
                gc.collect()  # one that the program has dropped does not count
            names = [private.variable_name(one) for n, one in self._made.items() if n > (self._late_from or 0)]
            if not names:
                return None
        return names[0]

    def untracked_prints(self, tracked: ObjectGraph) -> dict[int, str]:
        """Gives the names of those that no restore reaches, by a fingerprint of their values."""
        held = {*held_by(tracked), *map(id, self._streams.variables())}

        def untracked() -> list[tf.Variable]:
            firsts = (private.replicas_of(one)[0] for one in self._made.values() if not is_total(one))
            return [one for one in firsts if id(one) not in held]

        if untracked():
            gc.collect()
        return {print_of(one) or 0: private.variable_name(one) for one in untracked()}
