import numpy as np
import pytest

from shardpoint.errors import UsageError
from tests.programs import contrastive
from tests.support.alone import train
from tests.support.tensorflow import tf


@pytest.mark.parametrize(("replicas", "is_traced"), [(1, True), (3, False), (3, True)])
def test_a_loss_of_gathered_rows_trains_as_on_the_whole_batch(tmp_path, replicas, is_traced):
    found = []
    train(lambda run: found.extend(contrastive.on_replicas(run, is_traced)), tmp_path, 2, replicas)
    for weight, expected in zip(found, contrastive.plain(), strict=True):
        np.testing.assert_allclose(weight, expected, atol=1e-5)


MISUSES = {
    "inside the function that you give": lambda run: run.all_gather(tf.ones(2)),
    "a row for each example": lambda run: run.strategy.run(lambda: run.all_gather(1.0)),
    "outside tf.function": lambda run: run.strategy.run(run.barrier),
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_explained(tmp_path, message):
    with pytest.raises(UsageError, match=message):
        train(MISUSES[message], tmp_path, 1, 2)
