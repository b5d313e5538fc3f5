"""Random object graphs, with TensorFlow's own round trip as the oracle."""

import random

import pytest

import shardpoint
from tests.support.tensorflow import saved, tf

ASSERTIONS = ("assert_consumed", "assert_existing_objects_matched", "assert_nontrivial_match")


class Program:
    """One graph for each seed: nesting, sharing, cycles and slots, made in two parts.

    `change` leaves a few things out or adds a few, and `base` sets the values.
    """

    def __init__(self, seed, base, change=None):
        self.rng, self.base, self.change = random.Random(seed), base, change
        self.modules, self.variables, self.made = [tf.Module()], [], 0
        self.optimizer = tf.compat.v1.train.MomentumOptimizer(0.0, 0.5)
        self.root = tf.train.Checkpoint(top=self.modules[0], optimizer=self.optimizer)

    def _variable(self):
        self.variables.append(tf.Variable([self.base + len(self.variables)] * self.rng.randint(1, 3), name="same"))
        return self.variables[-1]

    def _thing(self, depth):
        kind = self.rng.choice(
            ["variable"] * 3 + ["shared", "module", "cycle"] + ["list", "tuple", "dict"] * (depth < 2)
        )
        if kind == "variable" or (kind == "shared" and not self.variables):
            return self._variable()
        if kind == "module":
            self.modules.append(tf.Module())
            return self.modules[-1]
        if kind in ("shared", "cycle"):
            return self.rng.choice(self.variables if kind == "shared" else self.modules)
        items = [self._thing(depth + 1) for _ in range(self.rng.randint(1, 3))]
        return {"list": list, "tuple": tuple, "dict": lambda items: {f"k/{n}.": item for n, item in enumerate(items)}}[
            kind
        ](items)

    def grow(self):
        for _ in range(5):
            self.made += 1
            parent = self.rng.choice(self.modules)
            setattr(parent, f"a{self.made}", self._thing(0))
        if self.change == "more":
            setattr(self.modules[0], f"more{self.made}", tf.Variable(0.0))

    def step(self, gradient):
        if self.variables:
            self.optimizer.apply_gradients([(tf.fill(v.shape, gradient), v) for v in self.variables[::2]])

    def observe(self, status):
        slots = [self.optimizer.get_slot(variable, "momentum") for variable in self.variables]
        verdicts = []
        for assertion in ASSERTIONS:
            try:
                verdicts.append(bool(getattr(status, assertion)()))
            except AssertionError:
                verdicts.append(False)
        return [None if v is None else v.numpy().tolist() for v in self.variables + slots], verdicts


def story(seed, restore):
    program = Program(seed, 500.0, "more" if seed % 4 == 0 else None)
    program.grow()
    status = restore(program.root).expect_partial()
    seen = [program.observe(status)]
    if seed % 5:
        program.grow()
        seen.append(program.observe(status))
    program.step(0.0)
    return [*seen, program.observe(status)]


@pytest.mark.parametrize("seed", range(40))
def test_each_restores_the_other_as_tensorflow_restores_itself(tmp_path, seed):
    program = Program(seed, 1.0)
    program.grow()
    program.grow()
    program.step(3.0)
    theirs = program.root.save(tmp_path / "theirs/x")
    ours = saved(tmp_path / "ours", program.root)
    assert tf.train.list_variables(ours) == tf.train.list_variables(theirs)
    expected = story(seed, lambda root: root.restore(theirs))
    assert story(seed, lambda root: root.restore(ours)) == expected
    assert story(seed, lambda root: shardpoint.restore(root, theirs, partial=True)) == expected
    assert story(seed, lambda root: shardpoint.restore(root, ours, partial=True)) == expected
