"""on_epoch_begin comes before the data of its epoch, and a PyDataset's hooks come when Keras calls them."""

import keras
import numpy as np
import pytest

from tests.support.alone import train
from tests.support.tensorflow import tf

X = np.zeros((8, 1), np.float32)


def constant_model():
    """Its loss is the mean of the labels."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    return model


class Staged(keras.utils.PyDataset):
    def __init__(self, events=None, name="", **options):
        super().__init__(**options)
        self.stage, self.events, self.name = 0, [] if events is None else events, name

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return X[:2], X[:2] + self.stage

    def on_epoch_begin(self):
        self.events.append(f"{self.name} begins")

    def on_epoch_end(self):
        self.events.append(f"{self.name} ends")


def by_variable():
    stage = tf.Variable(0.0)
    data = tf.data.Dataset.from_tensor_slices(X).map(lambda x: (x, x + stage)).batch(2)
    return data, {}, {"on_epoch_begin": lambda epoch, _: stage.assign_add(1.0)}


def by_variable_without_end():
    data, _, hooks = by_variable()
    return data.repeat(), {"steps_per_epoch": 4}, hooks


def by_closure(make):
    stage = {"now": 0}
    return *make(stage), {"on_epoch_begin": lambda epoch, _: stage.update(now=epoch + 1)}


def generated(stage):
    spec = tf.TensorSpec((2, 1))
    items = lambda: ((X[:2], X[:2] + stage["now"]) for _ in range(4))  # noqa: E731
    return tf.data.Dataset.from_generator(items, output_signature=(spec, spec)), {}


def by_attribute(hook, **options):
    data = Staged(workers=3)
    data.stage = int(hook == "on_epoch_end")
    return data, options, {hook: lambda epoch, _: setattr(data, "stage", data.stage + 1)}


CURRICULA = {
    "a variable": by_variable,
    "a variable, with steps_per_epoch": by_variable_without_end,
    "a generator": lambda: by_closure(generated),
    "map": lambda: by_closure(lambda stage: (X, {"batch_size": 2, "map": lambda x, _: (x, x + stage["now"])})),
    "a PyDataset": lambda: by_attribute("on_epoch_begin"),
    "a PyDataset, after each epoch": lambda: by_attribute("on_epoch_end"),
    "a PyDataset, with steps_per_epoch": lambda: by_attribute("on_epoch_begin", steps_per_epoch=2),
}


@pytest.mark.parametrize("stops", [(), (1, 4, 5)], ids=["undisturbed", "resumed"])
@pytest.mark.parametrize("name", CURRICULA)
def test_each_epoch_trains_on_the_stage_that_a_callback_has_set_for_it(tmp_path, name, stops):
    def function(run):
        data, options, hooks = CURRICULA[name]()
        with run.strategy.scope():
            model = constant_model()
        callbacks = [keras.callbacks.LambdaCallback(**hooks)]
        losses[:] = run.fit(model, data, epochs=3, callbacks=callbacks, verbose=0, **options).history.get("loss", ())

    losses = []
    for stop in (*stops, None):
        train(function, tmp_path, stop)
    assert losses == [1, 2, 3]


@pytest.mark.parametrize("steps", [None, 2])
def test_the_hooks_of_a_pydataset_come_in_the_order_that_keras_has(tmp_path, steps):
    def events(fit, model):
        seen = []
        hooks = ("on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end")
        noting = keras.callbacks.LambdaCallback(**{hook: lambda *_, hook=hook: seen.append(hook) for hook in hooks})
        data = {"x": Staged(seen, "training"), "validation_data": Staged(seen, "validation")}
        fit(model, **data, epochs=3, steps_per_epoch=steps, callbacks=[noting], verbose=0)
        return seen

    def function(run):
        with run.strategy.scope():
            model = constant_model()
        found.extend(events(run.fit, model))

    found = []
    train(function, tmp_path)
    assert found == events(keras.Model.fit, constant_model())
