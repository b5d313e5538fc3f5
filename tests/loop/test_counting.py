"""run.evaluate counts each example once, also in the metrics that its function updates."""

import keras
import numpy as np
import pytest
import tf_keras

from shardpoint.errors import UsageError
from tests.support.alone import train
from tests.support.tensorflow import tf

SCORES = np.random.default_rng(0).uniform(size=(9, 2)).astype(np.float32)  # batches of 4, 4 and 1
LABELS = (np.random.default_rng(1).uniform(size=(9, 2)) > 0.4).astype(np.float32)


def metrics():
    return keras.metrics.TruePositives(0.0), keras.metrics.AUC(), tf_keras.metrics.MeanAbsoluteError()


@pytest.mark.parametrize(("replicas", "wrap"), [(1, tf.function), (3, tf.function), (3, lambda function: function)])
def test_uneven_and_empty_shares_leave_metrics_and_losses_as_on_all_examples(tmp_path, replicas, wrap):
    loss = keras.losses.MeanSquaredError()

    def function(run):
        with run.strategy.scope():
            counted, mean = metrics(), keras.metrics.Mean()

        def measure(batch):
            for metric in counted:
                metric.update_state(*batch)
            mean.update_state(loss(*batch))
            return loss(*batch)

        found.append(run.evaluate(wrap(measure), (LABELS, SCORES), 4))
        found.extend(float(metric.result()) for metric in (mean, *counted))
        run.track(mean=mean)
        list(run.steps())

    found = []
    train(function, tmp_path, 1, replicas)
    assert found == pytest.approx([float(one(LABELS, SCORES)) for one in (loss, loss, *metrics())], rel=1e-5)


def test_a_metric_that_each_worker_would_count_for_itself_is_refused(tmp_path):
    metric = keras.metrics.Sum()
    with pytest.raises(UsageError, match=r"Make the metric in run\.strategy\.scope"):
        train(lambda run: run.evaluate(metric, SCORES, 4), tmp_path, 1, 2)
