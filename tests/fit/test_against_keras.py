"""run.fit gives what model.fit gives, over a stop in the middle of an epoch and a change of the layout."""

import pytest

from tests.programs import scripts
from tests.support.oracle import assert_as_plain, outcomes

SEVERAL_CALLS = ["transfer_learning", "teacher_and_student"]


SLOW = ["masked_sequences", "sample_weights", "clipping_and_decay", "named_outputs", "validation_options", "add_loss"]
SLOW += ["class_weights", "generator", "summed_loss_and_regularizers", "unreduced_loss", "batch_size_from_steps", "vae"]
SLOW += ["transfer_learning", "teacher_and_student", "constraint_and_xla"]


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[pytest.mark.soak] * (one in SLOW)) for one in scripts.SCRIPTS]
)
def test_a_script_gives_what_plain_keras_gives(tmp_path, name):
    first = 1 if name in ("constraint_and_xla", "accumulation", "gan", "several_outputs") else 2
    assert_as_plain(name, outcomes(name, tmp_path, [(7, first), (None, 3)])[-1])


@pytest.mark.parametrize("name", [*SEVERAL_CALLS, "plateau_and_early_stop", "vae"])
def test_a_finished_run_gives_the_same_again(tmp_path, name):
    for outcome in outcomes(name, tmp_path, [(None, 2), (None, 1)]):
        assert_as_plain(name, outcome)


def test_a_resume_just_after_the_first_call_goes_on_with_the_second(tmp_path):
    assert_as_plain(SEVERAL_CALLS[1], outcomes(SEVERAL_CALLS[1], tmp_path, [(5, 1), (10, 1), (None, 1)])[-1])
