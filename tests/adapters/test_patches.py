import contextlib
import itertools
import re

import keras
import pytest

from shardpoint.adapters.patches import Patch, require
from tests.support.servers import ROOT


def test_every_entry_is_used_and_names_a_test():
    source = "".join(path.read_text() for folder in ("shardpoint", "workers") for path in (ROOT / folder).rglob("*.py"))
    assert set(re.findall(r"\bPatch\.([A-Z_]+)", source)) == set(Patch.__members__)
    assert [patch.test for patch in Patch if not (ROOT / patch.test).exists()] == []


def test_a_name_that_is_gone_raises():
    with pytest.raises(AttributeError, match="has no _renamed, which Shardpoint replaces"):
        require(keras.Variable, "_renamed")
    with pytest.raises(AttributeError, match="_clip_gradients"), Patch.CLIP.around(print, on=keras.layers.Dense(1)):
        pass


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("on_one", [False, True])
def test_patches_may_end_in_any_order(order, on_one):
    optimizer, stacks = keras.optimizers.SGD(), [contextlib.ExitStack() for _ in order]
    for number, stack in enumerate(stacks):
        add = lambda stock, *args, number=number: stock(*args) + 10**number  # noqa: E731
        stack.enter_context(Patch.SCALE_LOSS.around(add, on=optimizer if on_one else None))
    for ended, number in enumerate(order, 1):
        stacks[number].close()
        assert optimizer.scale_loss(0) == sum(10**left for left in order[ended:])
    assert "scale_loss" not in {**vars(optimizer), **vars(keras.optimizers.Optimizer)}
