"""What `export` or any other program wrote as safetensors comes back."""

import json

import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import shardpoint
from shardpoint.errors import DamagedError, MismatchError
from shardpoint.runs import weights
from shardpoint.runs.locations import locate
from shardpoint.stores.store import Store, open_store
from tests.support.tensorflow import bits, saved, tf


def model(table=keras.layers.Embedding):
    layers = [table(9, 4), keras.layers.Dense(4), keras.layers.Dropout(0.1), keras.layers.Dense(4)]
    made = keras.Sequential([keras.Input((), dtype="int64"), *layers])
    made.compile("adam", "mse")
    return made


@pytest.mark.parametrize("file_bytes", [10**9, 100], ids=["one file", "with an index"])
def test_an_export_comes_back_from_any_store_by_any_of_its_names(tmp_path, place, monkeypatch, file_bytes):
    (url, options), stored = place, model(lambda *shape: shardpoint.ShardedEmbedding(None, *shape))
    monkeypatch.setattr(weights, "FILE_BYTES", file_bytes)
    reader = locate(saved(tmp_path / "run", {"model": stored})).reader
    files = weights.write(reader, weights.choose(reader, ()), open_store(f"{url}/out", options), "model", int)
    for name in ("out", "out/model", "out/model.safetensors", f"out/{files[-1]}"):
        fresh = model()  # whose layers Keras has given other numbers
        shardpoint.restore({"model": fresh}, f"{url}/{name}", storage_options=options).assert_consumed()
        assert bits(fresh.trainable_weights) == bits(stored.trainable_weights)


def exported(folder, made):
    reader = locate(saved(folder / "run", {"model": made})).reader
    weights.write(reader, weights.choose(reader, ()), open_store(str(folder / "out")), "model", int)
    return folder / "out"


def test_named_layers_in_another_order_do_not_get_each_others_weights(tmp_path):
    def towers(*names):
        ids = keras.Input((), dtype="int64")
        return keras.Model(ids, [keras.layers.Embedding(9, 2, name=name)(ids) for name in names])

    with pytest.raises(MismatchError, match="would get the weights of another layer"):
        shardpoint.restore({"model": towers("items", "users")}, exported(tmp_path, towers("users", "items")))


@pytest.mark.parametrize("kind", [str, ord])
def test_an_export_takes_new_tokens_at_the_end_and_no_other_order(tmp_path, kind):
    def table(tokens):
        lookup = keras.layers.StringLookup if kind is str else keras.layers.IntegerLookup
        ids = keras.Input((), dtype="string" if kind is str else "int64")
        return keras.Model(
            ids, keras.layers.Embedding(len(tokens) + 1, 2, name="words")(lookup(vocabulary=[*map(kind, tokens)])(ids))
        )

    stored, grown = table("abc"), table("abcd")
    export = exported(tmp_path, stored)
    assert "4 tokens kept, 1 added" in str(shardpoint.restore({"model": grown}, export, grow=True))
    assert (grown.get_weights()[0][:4] == stored.get_weights()[0]).all()
    for tokens, grow in (("cab", False), ("cab", True), ("dabc", True)):
        for include in ((), "model"):
            with pytest.raises(MismatchError, match=r"other tokens than the exported|lacks the tokens"):
                shardpoint.restore({"model": table(tokens)}, export, grow=grow, include=include)
    assert "1 added" in str(shardpoint.restore(table("abcd"), export, grow=True))  # which goes by names
    with pytest.raises(MismatchError, match="other tokens than the exported"):
        shardpoint.restore(table("cab"), export)


def test_another_programs_file_goes_by_names_and_rules(tmp_path):
    kernel, half = np.arange(6, dtype=np.float32).reshape(3, 2), np.ones(2, ml_dtypes.bfloat16)
    safetensors.numpy.save_file({"fc.weight": kernel, "half": half}, file := tmp_path / "other.safetensors")
    layer, scale = keras.layers.Dense(2, use_bias=False, name="head"), tf.Variable(tf.zeros(2, tf.bfloat16))
    layer.build((None, 3))
    with pytest.raises(MismatchError, match=r"(?s)has no stored value.*fc\.weight"):
        shardpoint.restore({"layer": layer, "half": scale}, file)
    shardpoint.restore({"layer": layer, "half": scale}, file, rename={"fc.weight": "head/kernel"}).assert_consumed()
    assert (layer.kernel.numpy() == kernel).all()
    assert (scale.numpy() == half).all()


def test_only_the_rows_that_are_wanted_are_read(tmp_path, monkeypatch):
    table = np.random.default_rng(0).random((100_000, 8), np.float32)
    safetensors.numpy.save_file({"table": table}, tmp_path / "table.safetensors")
    stored, sizes, stream = shardpoint.open_checkpoint(tmp_path)["table"], [], Store.stream
    monkeypatch.setattr(Store, "stream", lambda *given: (sizes.append(given[3]), stream(*given))[1])
    assert (stored[50_000:50_010] == table[50_000:50_010]).all()
    assert sizes == [10 * 8 * 4]


def with_header(**entry):
    header = json.dumps({"v": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **entry}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("v.safetensors", b""),
        ("v.safetensors", b"version https://git-lfs.github.com/spec/v1"),
        ("v.safetensors", with_header()[:-1]),
        ("v.safetensors", with_header(data_offsets=[0, 4])),
        ("v.safetensors", with_header(shape=[-2])),
        ("v.safetensors.index.json", b'{"weight_map": {"v": "absent.safetensors"}}'),
        ("v.safetensors.index.json", b'{"weight_map": {"v": "../v.safetensors"}}'),
    ],
)
def test_a_broken_file_is_named(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DamagedError, match=r"\.safetensors"):
        shardpoint.restore({"v": tf.Variable([1.0, 1.0])}, tmp_path / name)
