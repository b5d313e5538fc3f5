"""Programs for well-known methods give what model.fit gives, with uneven shares and over a change of the layout."""

import pytest

from tests.programs import scripts
from tests.programs.architecture_scripts import ORDINARY
from tests.support.oracle import assert_as_plain, outcomes

IN_CI = (
    *("image_classifier", "language_model_with_its_own_step", "stateful_forecaster"),
    *("sharpness_aware_with_clipping", "accumulation_by_hand"),
    *("moco", "centre_loss", "metrics_of_every_kind", "eager_step_with_numpy"),
    *("sparse_inputs", "stochastic_depth"),
)
# The global random streams give new numbers after a resume, so these can equal plain Keras only without one.
DRAW_GLOBALLY = ("dcgan_with_spectral_normalization", "diffusion", "global_random_numbers")


@pytest.mark.parametrize("name", IN_CI)
def test_a_method_gives_what_plain_keras_gives(tmp_path, caplog, name):
    caplog.set_level("INFO", "shardpoint")
    assert_as_plain(name, outcomes(name, tmp_path, [(None, 2)])[-1])
    assert name not in ORDINARY or "need the whole batch" not in caplog.text


@pytest.mark.parametrize(
    ("name", "legs"),
    [
        ("metrics_of_every_kind", [(2, 1), (None, 1)]),
        ("random 6", [(3, 1), (None, 2)]),
        ("random 27", [(4, 2), (None, 2)]),
    ],
    ids=["traced, between epochs", "eager, between epochs", "eager, within an epoch"],
)
def test_a_metric_that_the_step_builds_counts_each_example_of_its_epoch_once_after_a_resume(tmp_path, name, legs):
    assert_as_plain(name, outcomes(name, tmp_path, legs)[-1])


@pytest.mark.soak
@pytest.mark.parametrize("name", scripts.METHODS)
def test_every_method_gives_what_plain_keras_gives_through_two_resizes(tmp_path, caplog, name):
    caplog.set_level("INFO", "shardpoint")
    legs = [(None, 3)] if name in DRAW_GLOBALLY else [(1, 1), (2, 2), (None, 3)]
    assert_as_plain(name, outcomes(name, tmp_path, legs)[-1])
    assert name not in ORDINARY or "need the whole batch" not in caplog.text


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.soak] * (seed != 0)) for seed in range(28)])
def test_a_random_script_gives_what_plain_keras_gives_through_a_resize(tmp_path, seed):
    legs = [(1 + seed % 4, 3 - seed % 2), (None, 2 + seed % 2)]
    assert_as_plain(f"random {seed}", outcomes(f"random {seed}", tmp_path, legs)[-1])
