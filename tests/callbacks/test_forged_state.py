"""A checkpoint that someone has forged makes no object of a class that is not the program's own and plain."""

import dataclasses
import json
import subprocess
import tempfile

import keras
import pytest

from shardpoint.callbacks.state import CallbackState
from shardpoint.errors import MismatchError
from tests.support.tensorflow import tf

RAN = []


class Plain:
    level = property(lambda self: RAN.append("get"), lambda self, value: RAN.append("set"))

    def __class_getitem__(cls, item):
        RAN.append(item)


@dataclasses.dataclass
class Finalized:
    def __del__(self):
        RAN.append("del")


def restored(callback, attribute, tree):
    state, entries = CallbackState([callback]), [[f"{type(callback).__name__}-0", attribute, tree, []]]
    state._restore_from_tensors({"values": tf.constant(json.dumps(entries)), "arrays": tf.constant("")})
    state.apply()
    return vars(callback).get(attribute)


def name(kind):
    return f"{kind.__module__}:{kind.__qualname__}"


@pytest.mark.parametrize(
    "tree",
    [
        *(["record", False, name(kind), {}] for kind in (subprocess.Popen, tempfile.TemporaryDirectory, Finalized)),
        ["record", False, name(keras.callbacks.CSVLogger), {}],
        ["member", name(Plain), "x"],
        ["tuple", name(subprocess.Popen), []],
    ],
    ids=lambda tree: str(tree[:3]),
)
def test_another_class_is_refused(tree):
    with pytest.raises(MismatchError, match="which is no plain class of the program's own"):
        restored(keras.callbacks.Callback(), "kept", ["list", False, [tree]])
    assert RAN == []


def test_a_plain_class_gets_its_fields_and_runs_nothing():
    callback = keras.callbacks.Callback()
    callback.kept = Plain()
    assert vars(restored(callback, "kept", ["record", True, name(Plain), {"level": 3}])) == {"level": 3}
    assert RAN == []


def test_a_checkpoint_cannot_say_where_a_callback_writes(tmp_path):
    assert restored(keras.callbacks.CSVLogger(tmp_path / "log"), "filename", "elsewhere") == str(tmp_path / "log")
