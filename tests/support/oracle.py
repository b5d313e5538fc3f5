"""What plain `model.fit` makes of each script in tests/programs/scripts.py."""

import contextlib
import functools

import numpy as np

from tests.programs import scripts
from tests.support.alone import train
from tests.support.tensorflow import default_device, tf


@functools.cache
def plain(name):
    try:
        with default_device("CPU:0"):
            return scripts.outcome(name, contextlib.nullcontext, lambda model, *args, **more: model.fit(*args, **more))
    finally:
        tf.random.set_seed(None)


def outcomes(name, url, legs):
    """Gives what run.fit makes of a script in each leg, which has its `steps` and its number of replicas."""
    found = []
    for steps, replicas in legs:
        train(lambda run: found.append(scripts.outcome(name, run.strategy.scope, run.fit)), url, steps, replicas)
    return found


def assert_as_plain(name, found):
    expected = plain(name)
    assert found.keys() == expected.keys()
    for key in expected:
        np.testing.assert_allclose(found[key], expected[key], rtol=1e-5, atol=1e-5, err_msg=f"{name}: {key}")
