"""A resumed Keras model goes on exactly as an uninterrupted one does."""

import keras
import numpy as np
import pytest
import tf_keras

import shardpoint
from shardpoint.errors import MismatchError
from tests.support.tensorflow import bits, saved, tf

X = tf.constant(np.random.default_rng(0).normal(size=(8, 4)), tf.float32)
OPTIMIZERS = {
    name: kind
    for name, kind in vars(keras.optimizers).items()
    if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and name not in ("Optimizer", "LossScaleOptimizer")
}
OPTIMIZERS |= {
    "MultiOptimizer": lambda: keras.optimizers.MultiOptimizer(
        keras.optimizers.OptimizerMap(keras.optimizers.Adam(), {".*bias": keras.optimizers.SGD(momentum=0.5)})
    ),
    "EMA": lambda: keras.optimizers.Adam(use_ema=True, ema_overwrite_frequency=2),
    "accumulation midway": lambda: keras.optimizers.Adam(gradient_accumulation_steps=2),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 4.0, dynamic_growth_steps=2),
}


class Net(keras.Model):
    """With all that stock checkpoints drop: layers in a list, a nameless weight, dropout seeds and a metric."""

    def __init__(self, dtype=None):
        super().__init__()
        self.blocks = [keras.layers.Dense(5, dtype=dtype), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)]
        self.head = keras.layers.Dense(2)
        self.seen = keras.metrics.Mean()

    def build(self, shape):
        self.add_weight(shape=(4,), initializer="random_normal")

    def call(self, x, training=False):
        x += self._trainable_variables[0]
        for block in self.blocks:
            x = block(x, training=training) if not isinstance(block, keras.layers.Dense) else block(x)
        return self.head(x)


def stepper(model, optimizer):
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.cast(model(X, training=True), tf.float32) - 1))
            scaled = (
                optimizer.scale_loss(loss)
                if isinstance(optimizer, keras.Optimizer)
                else getattr(optimizer, "get_scaled_loss", tf.identity)(loss)
            )
        gradients = getattr(optimizer, "get_unscaled_gradients", list)(tape.gradient(scaled, model.trainable_variables))
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        if hasattr(model, "seen"):
            model.seen.update_state(loss)

    return step


def assert_resumes(tmp_path, make, before=3, wrap=lambda step: step):
    def everything(model, optimizer):
        slots = optimizer.variables
        if callable(slots):  # an older optimizer lists them in the order of their making
            slots = sorted(slots(), key=lambda slot: slot.numpy().tobytes())
        return bits([*model.variables, *slots, *getattr(model, "metrics_variables", ())])

    model, optimizer = make()
    model(X)
    step = wrap(stepper(model, optimizer))
    for _ in range(before):
        step()
    saved(tmp_path, {"model": model, "optimizer": optimizer})
    again, fresh = make()
    status = shardpoint.Checkpointer(tmp_path).restore({"model": again, "optimizer": fresh})
    resumed = wrap(stepper(again, fresh))
    for _ in range(2):
        step()
        resumed()
    assert everything(again, fresh) == everything(model, optimizer)
    return status


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_keras_optimizer_resumes_into_objects_that_never_stepped(tmp_path, name):
    dtype = "mixed_float16" if name == "loss scale" else None
    assert_resumes(tmp_path, lambda: (Net(dtype), OPTIMIZERS[name]())).assert_consumed()


@pytest.mark.parametrize("name", ["Adam", "loss scale"])
def test_variables_made_in_a_traced_function(tmp_path, name):
    assert_resumes(tmp_path, lambda: (Net(), OPTIMIZERS[name]()), wrap=tf.function).assert_consumed()


def test_an_optimizer_that_never_stepped(tmp_path):
    status = assert_resumes(tmp_path, lambda: (Net(), keras.optimizers.Adam()), before=0)
    assert any("_momentums/0" in name for name in status.unrestored)


def test_frozen_layers_and_a_symbolic_build(tmp_path):
    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = keras.Sequential([keras.layers.Dense(3, trainable=False), keras.layers.Dropout(0.5)])
            self.attention = keras.layers.MultiHeadAttention(1, 2, dropout=0.5)

        def call(self, x, training=False):
            x = self.inner(x, training=training)[None]
            return self.attention(x, x, training=training)

    assert_resumes(tmp_path, lambda: (Outer(), keras.optimizers.Adam())).assert_consumed()


@pytest.mark.parametrize("name", ["Adam", "SGD", "legacy Adam", "loss scale"])
def test_tf_keras(tmp_path, name):
    def make():
        layers = tf_keras.layers
        dense = layers.Dense(5, dtype="mixed_float16" if name == "loss scale" else None)
        optimizer = {
            "Adam": tf_keras.optimizers.Adam,
            "SGD": lambda: tf_keras.optimizers.SGD(momentum=0.9),
            "legacy Adam": tf_keras.optimizers.legacy.Adam,
            "loss scale": lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam(), True, 4.0, 2),
        }[name]()
        return tf_keras.Sequential(
            [dense, layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(2)]
        ), optimizer

    tf_keras.backend.experimental.enable_tf_random_generator()
    tf_keras.utils.set_random_seed(1)
    try:
        assert_resumes(tmp_path, make).assert_consumed()
    finally:
        tf_keras.backend.experimental.disable_tf_random_generator()
        tf.random.set_seed(None)


def trained(library=keras, frozen=None, steps=1):
    model = library.Sequential(
        [library.Input((4,)), *(library.layers.Dense(4, trainable=n != frozen) for n in range(3))]
    )
    optimizer = library.optimizers.Adam()
    for _ in range(steps):
        stepper(model, optimizer)()
    return {"model": model, "optimizer": optimizer}


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_slots_saved_with_another_layer_frozen_are_refused(tmp_path, library):
    saved(tmp_path, trained(library, frozen=0))
    built, unbuilt = trained(library, frozen=1), trained(library, frozen=1, steps=0)
    before = bits(built["model"].variables)
    with pytest.raises(
        MismatchError, match=r"slots for model/layer.*0/_?kernel.*stored ones are for model/layer.*1/_?kernel"
    ):
        shardpoint.restore(built, tmp_path)
    assert bits(built["model"].variables) == before
    shardpoint.restore(unbuilt, tmp_path)
    with pytest.raises(MismatchError, match="slots for"):
        stepper(**unbuilt)()


def test_another_kind_of_optimizer_takes_no_slots_by_position(tmp_path):
    saved(tmp_path, trained())
    root = trained(steps=0) | {"optimizer": keras.optimizers.SGD(momentum=0.5)}
    root["optimizer"].build(root["model"].trainable_variables)
    with pytest.raises(MismatchError, match=r"momentums/0 .* has no stored value"):
        shardpoint.restore(root, tmp_path)


def test_a_model_alone_and_an_optimizer_alone(tmp_path):
    before, after = trained(), trained(steps=2)
    saved(tmp_path / "both", before)
    status = shardpoint.restore({"model": after["model"]}, tmp_path / "both").assert_existing_objects_matched()
    assert len(status.unused) == 14
    assert all(name.startswith("optimizer/") for name in status.unused)
    shardpoint.restore(
        {"optimizer": after["optimizer"]}, saved(tmp_path / "alone", {"optimizer": before["optimizer"]})
    ).assert_consumed()
    assert bits(after["optimizer"].variables + after["model"].variables) == bits(
        before["optimizer"].variables + before["model"].variables
    )


def test_stock_checkpoints_of_keras_lack_seeds_and_the_status_says_so(tmp_path):
    def make():
        return tf.train.Checkpoint(model=keras.Sequential([keras.layers.Dense(3), keras.layers.Dropout(0.5)]))

    before, after = make(), make()
    expected = before.model(X)
    status = shardpoint.restore(after, before.save(tmp_path / "x"))
    np.testing.assert_array_equal(after.model(X), expected)
    assert [name.partition(" ")[0] for name in status.assert_consumed().unrestored] == [
        "model/layers/1/seed_generator/state"
    ]


def test_a_save_before_the_first_step_keeps_the_waiting_slots(tmp_path):
    before, after = trained(), trained(steps=0)
    saved(tmp_path, before)
    with shardpoint.Checkpointer(tmp_path, keep_last=1) as checkpointer:
        checkpointer.restore(after)
        checkpointer.save(2, after)
    last = trained(steps=3)
    shardpoint.restore(last, tmp_path).assert_consumed()
    assert bits(last["optimizer"].variables) == bits(before["optimizer"].variables)


class Counting(keras.layers.Dense):
    """It holds weights, and has state of its own as well."""

    def _serialize_to_tensors(self):
        return {"calls": tf.constant(1)}

    def _restore_from_tensors(self, tensors):
        pass


@pytest.mark.parametrize("kind", [keras.layers.Dense, Counting])
def test_a_save_that_would_drop_an_unbuilt_layer_is_refused(tmp_path, kind):
    layer = kind(2)
    layer(X)
    saved(tmp_path, {"layer": layer})
    checkpointer, root = shardpoint.Checkpointer(tmp_path), {"layer": kind(2)}
    checkpointer.restore(root)
    with pytest.raises(MismatchError, match="layer is not built yet"):
        checkpointer.save(2, root)


def test_a_layer_is_checked_when_it_builds(tmp_path):
    layer = keras.layers.Dense(2, use_bias=False)
    layer(X)
    saved(tmp_path, {"layer": layer, "unused": keras.layers.Dense(2)})
    for later, cause in [
        (keras.layers.Dense(3), r"is float32\[4, 3\]"),
        (keras.layers.Dense(2), "bias.* has no stored value"),
    ]:
        root = {"layer": later, "unused": keras.layers.Dense(2)}
        shardpoint.restore(root, tmp_path)
        root["unused"](X)  # it was not built when it was saved either
        with pytest.raises(MismatchError, match=cause):
            later(X)


def test_a_warm_start_with_a_renamed_layer_and_a_new_head(tmp_path):
    def model(body, outputs):
        made = tf.Module()
        setattr(made, body, keras.layers.Dense(3))
        made.head = keras.layers.Dense(outputs)
        made.head(getattr(made, body)(X))
        return made

    before, after = model("encoder", 2), model("body", 7)
    saved(tmp_path, {"model": before})
    rename = {"model/encoder": "model/body"}
    for include in (["model/body"], ["!model/head"], "model/b*"):
        status = shardpoint.restore({"model": after}, tmp_path, include=include, rename=rename)
        assert (len(status.restored), len(status.unused), len(status.unrestored)) == (2, 2, 2)
    assert bits(after.body.variables) == bits(before.encoder.variables)
    assert "Left new (2):\n  model/head/" in str(status)
    for rules in (
        {"include": ["model/bdy"]},
        {"include": ["model/encoder"]},
        {"rename": {"model/encodr": "model/body"}},
        {"rename": {"model/encoder": "model/bdy"}},
    ):
        with pytest.raises(MismatchError, match="matches nothing"):
            shardpoint.restore({"model": after}, tmp_path, **rules)


def test_slots_that_have_stepped_are_not_left_beside_weights_that_had_not(tmp_path):
    saved(tmp_path, trained(steps=0))
    with pytest.raises(MismatchError, match=r"_momentums/0 .* has no stored value"):
        shardpoint.restore(trained(), tmp_path)


def test_a_variable_that_missed_its_stored_value_is_not_saved_over_it(tmp_path):
    saved(tmp_path, {"a": tf.Variable(1), "b": tf.Variable(1)})
    checkpointer, root = shardpoint.Checkpointer(tmp_path), {"a": tf.Variable(0)}
    checkpointer.restore(root)
    with pytest.raises(MismatchError, match="b never got its stored value"):
        checkpointer.save(2, root | {"b": tf.Variable(0)})


def test_a_changed_layer_is_named_before_its_slots(tmp_path):
    def built(width):
        model = keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(width) for _ in range(3))])
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
        return {"model": model}

    saved(tmp_path, built(2))
    with pytest.raises(MismatchError) as raised:
        shardpoint.restore(built(4), tmp_path)
    assert ["optimizer" in line for line in str(raised.value).splitlines()[1:9]] == [False] * 6 + [True] * 2


@pytest.mark.parametrize("is_built", [True, False])
def test_a_weight_that_tensorflow_left_out_is_refused_unless_the_restore_is_partial(tmp_path, is_built):
    class Listing(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.rest = keras.layers.Dense(3), [keras.layers.Dense(3)]

        def call(self, x):
            return self.rest[0](self.first(x))

    def restored(**options):
        model = Listing()
        if is_built:
            model(X)
        shardpoint.restore({"model": model}, prefix, **options)
        model(X)
        return model

    (before := Listing())(X)
    prefix = tf.train.Checkpoint(model=before).save(tmp_path / "x")
    with pytest.raises(shardpoint.MismatchError, match=r"(?s)model/rest/0/_kernel .*has no stored value.*partial=True"):
        restored()
    assert bits(restored(partial=True).first.weights) == bits(before.first.weights)
