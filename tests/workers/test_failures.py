"""The mistakes are made for real, so that a release which rewords its error fails here."""

import keras
import numpy as np
import pytest

from shardpoint_workers.failures import failure_of
from tests.support.alone import train

X = np.ones((8, 2), np.float32)


def compiled():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize(
    ("mistake", "hint"),
    [
        (lambda run: run.fit(compiled(), (X, X), batch_size=4), "inside `with run.strategy.scope():`"),
    ],
)
def test_a_common_mistake_is_answered_with_its_cure(tmp_path, mistake, hint):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as raised:
        train(mistake, tmp_path, steps=1, replicas=2)
    assert hint in str(failure_of(raised.value, (), False, "a:b").error).splitlines()[-1]
