"""`shardpoint export`, read back with the safetensors library."""

import json
import os

import keras
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import shardpoint
from shardpoint.runs import weights
from shardpoint.runs.locations import locate
from shardpoint.stores.store import open_store
from tests.support import arrays, cli
from tests.support.alone import train
from tests.support.tensorflow import saved, tf


def classifier():
    layers = [keras.layers.Dense(3, name="body"), keras.layers.BatchNormalization(name="norm")]
    layers += [keras.layers.Dropout(0.5), keras.layers.Dense(1, name="head")]
    return keras.Sequential([keras.Input((4,)), *layers], name="net")


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    url, models = tmp_path_factory.mktemp("run"), []

    def function(run):
        with run.strategy.scope():
            models.append(classifier())
            models[0].compile("adam", "mse", metrics=["mae"])
        x = np.arange(32, dtype=np.float32).reshape(8, 4)
        stopping = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
        run.fit(models[0], x, x[:, :1], batch_size=4, callbacks=[stopping])

    train(function, url, 1)
    return url, models[0]


def exported(location, folder, *rules):
    cli.shardpoint("export", location, folder / "out", *(f"--include={rule}" for rule in rules))
    return safetensors.numpy.load_file(folder / "out.safetensors")


def test_a_model_gives_its_weights_under_their_keras_names_and_no_tensorflow_is_imported(fitted, tmp_path):
    url, model = fitted
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    assert "tensorflow" not in cli.shardpoint("export", url, tmp_path / "a/b.safetensors", env=environment).stderr
    found = safetensors.numpy.load_file(tmp_path / "a/b.safetensors")
    np.testing.assert_equal(found, {weight.path: weight.numpy() for weight in model.weights})
    assert os.listdir(tmp_path / "a") == ["b.safetensors"]


def test_include_rules(fitted, tmp_path):
    url, model = fitted
    assert set(exported(url, tmp_path, "model/layers/0")) == {"net/body/kernel", "net/body/bias"}
    assert not any("head" in name for name in exported(url, tmp_path, "!model/layers/3"))
    everything = [*model.weights, *model.optimizer.variables]
    assert set(exported(url, tmp_path, "model", "model/optimizer")) == {one.path for one in everything}
    assert "The nearest: model" in cli.shardpoint("export", url, tmp_path / "x", "--include=modle", code=1).stderr


def test_the_model_of_an_earlier_fit_is_exported_only_by_its_path(tmp_path):
    def function(run):
        for name in ("teacher", "student", None):
            with run.strategy.scope():
                if name:
                    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, name="only")], name=name)
                model.compile("adam", "mse")
            run.fit(model, np.ones((2, 1)), np.ones((2, 1)), epochs=1)

    train(function, tmp_path / "run")
    rule = "_shardpoint/ended/0/weights"
    assert set(exported(tmp_path / "run", tmp_path)) == {"student/only/kernel", "student/only/bias"}
    assert set(exported(tmp_path / "run", tmp_path, rule)) == {"teacher/only/kernel", "teacher/only/bias"}


def test_two_models_with_the_same_names_and_odd_dtypes(tmp_path):
    root = {"teacher": classifier(), "student": classifier(), "text": tf.Variable("a"), "notes": shardpoint.State(a=1)}
    root |= {"half": tf.Variable([1.5], dtype=tf.bfloat16), "count": tf.Variable(3), "wave": tf.Variable(1j)}
    root |= {"noise": tf.random.Generator.from_seed(1), "total": keras.metrics.Sum()}
    saved(tmp_path / "run", root)
    assert "complex128 of wave" in cli.shardpoint("export", tmp_path / "run", tmp_path / "out", code=2).stderr
    found = exported(tmp_path / "run", tmp_path, "!wave")
    assert len(found) == 2 * 8 + 2
    np.testing.assert_equal(found["student/layers/0/_kernel"], root["student"].weights[0].numpy())
    assert (found["half"].dtype, found["count"].shape) == (ml_dtypes.bfloat16, ())


@pytest.mark.parametrize("is_ours", [True, False])
def test_keys_with_slashes_hide_no_tensor(tmp_path, is_ours):
    one, two, three, four = (tf.Variable([float(n)]) for n in range(4))
    root = {"state": {"a/b": one, "a": {"b": two}, "a/b~2": three, "": {"a/b": four}}}
    prefix = saved(tmp_path / "run", root) if is_ours else tf.train.Checkpoint(**root).write(str(tmp_path / "own"))
    weights = exported(prefix, tmp_path)
    assert sorted(float(value[0]) for value in weights.values()) == [0, 1, 2, 3]
    assert weights["state/a/b"] == 1
    assert cli.shardpoint("inspect", prefix).stdout.count("float32") == 4


def test_tensorflows_own_checkpoints(tmp_path):
    model = classifier()
    shardpoint.export_saved_model(model, tmp_path / "served")
    assert set(exported(tmp_path / "served", tmp_path)) == {weight.path for weight in model.weights}
    (optimizer := keras.optimizers.Adam()).build(model.trainable_weights)
    tf.train.Checkpoint(optimizer=optimizer).write(str(tmp_path / "stock"))
    assert set(exported(tmp_path / "stock", tmp_path)) == {weight.path for weight in model.trainable_weights}
    names = ["dense/kernel", "dense/kernel/Adam", "beta1_power"]
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "old"), tensor_names=names, shape_and_slices=[""] * 3, tensors=[1.0] * 3)
    assert set(exported(tmp_path / "old", tmp_path)) == set(exported(tmp_path / "old", tmp_path, "dense")) == {names[0]}
    assert set(exported(tmp_path / "old", tmp_path, "dense", "*/Adam")) == set(names[:2])


def test_large_state_goes_into_several_files_with_an_index(place, tmp_path_factory, monkeypatch):
    url, options = place
    root = {
        name: tf.Variable(np.full(size, size, np.uint8)) for name, size in zip("abcd", (60, 40, 250, 1), strict=True)
    }
    with shardpoint.Checkpointer(f"{url}/run", storage_options=options) as checkpointer:
        checkpointer.save(1, root)
    flags = [f"--storage-option={name}={value}" for name, value in options.items()]
    assert cli.as_json("export", f"{url}/run", f"{url}/out/m", *flags)["files"] == [f"{url}/out/m.safetensors"]
    monkeypatch.setattr(weights, "FILE_BYTES", 100)
    reader, store = locate(f"{url}/run", options).reader, open_store(f"{url}/out", options)
    weights.write(reader, weights.choose(reader, ()), store, "m", lambda size: None)
    parts = [f"m-0000{n}-of-00003.safetensors" for n in (1, 2, 3)]
    assert store.names() == [*parts, "m.safetensors.index.json"]
    index = json.loads(store.read("m.safetensors.index.json"))
    assert index == {"metadata": {"total_size": 351}, "weight_map": dict(zip("abcd", [parts[0], *parts], strict=True))}
    for name, file in index["weight_map"].items():
        np.testing.assert_equal(safetensors.numpy.load(store.read(file))[name], root[name].numpy())


def test_damage_leaves_the_earlier_export(tmp_path):
    saved(tmp_path / "run", {"w": tf.Variable(tf.ones(1000))})
    exported(tmp_path / "run", tmp_path)
    arrays.flip(next(tmp_path.glob("run/step-*/state.data-00000*")))
    cli.shardpoint("export", tmp_path / "run", tmp_path / "out", code=3)
    assert safetensors.numpy.load_file(tmp_path / "out.safetensors")["w"].sum() == 1000
    assert sorted(os.listdir(tmp_path)) == ["out.safetensors", "run"]
