"""The programs that wrote tests/stored."""

import fsspec
import keras
import numpy as np
import pyarrow.parquet
import tensorflow as tf

import shardpoint


def stored(run):
    """What tests/stored holds."""
    with run.strategy.scope():
        layer = keras.Sequential([keras.Input((3,)), keras.layers.Dense(700), keras.layers.Dropout(0.5)])
        total = keras.metrics.Sum()
    notes = shardpoint.State()
    run.track(layer=layer, notes=notes, total=total)
    for step in run.steps():
        layer.weights[0].assign(np.arange(2100.0).reshape(3, 700) + step + 1)
        run.strategy.run(lambda: total.update_state(run.rank + 1.0))
        notes["step"] = step + 1


def stored_fit(run, calls=1):
    """What tests/stored holds of run.fit. It returns each History."""
    x = np.arange(80, dtype=np.float32).reshape(20, 4) % 7 / 7
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="ones")])
    histories = []
    for _ in range(calls):
        with run.strategy.scope():
            model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", metrics=["mae"])
        callbacks = [
            keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=2, min_delta=99.0),
            keras.callbacks.EarlyStopping("mae", mode="min", patience=9, restore_best_weights=True),
        ]
        if calls == 1:
            history = run.fit(model, (x, x[:, :1]), batch_size=7, callbacks=callbacks)
        else:
            data = tf.data.Dataset.from_tensor_slices((x, x[:, :1])).shuffle(9, seed=1).batch(7)
            history = run.fit(model, data, epochs=4, callbacks=callbacks)
        histories.append(history.history)
    return histories


def stored_statistics(run):
    """What tests/stored holds of state that differed by replica. It returns the model."""
    x = np.arange(80, dtype=np.float32).reshape(20, 4) % 7 / 7
    with run.strategy.scope():
        layers = [
            keras.layers.BatchNormalization(momentum=0.5),
            keras.layers.Dropout(0.5),
            keras.layers.Dense(1, "sigmoid"),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.SGD(0.1), "mse", metrics=[keras.metrics.TruePositives(0.0, "count")])
    run.fit(model, x, np.ones(20), epochs=3, batch_size=6)
    return model


def stored_frozen(run, epochs):
    """What tests/stored holds of a frozen layer. It returns the best weights, which are those of the first epoch."""
    with run.strategy.scope():
        base = keras.layers.Dense(130, kernel_initializer="identity", trainable=False)
        model = keras.Sequential([keras.Input((130,)), base, keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(1e-3), "mse")
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    run.fit(model, np.ones((4, 130), np.float32), np.ones(4, np.float32), epochs=epochs, callbacks=[stopping])
    return stopping.best_weights


def listed_layers(names=("first", "second (b)")):
    """Gives a model whose layers TensorFlow does not see, so that only the manifest has their names."""
    model = keras.Model()
    model.parts = [keras.layers.Dense(2, name=name, kernel_initializer="ones") for name in names]
    for layer in model.parts:
        layer.build((1, 2))
    model.built = True
    return model


def stored_rounds(run, db_pwd="", epochs=2):
    """What tests/stored holds of two calls of run.fit with one optimizer, on Parquet files. It returns the model."""
    with fsspec.open("memory://rounds/a.parquet", "wb") as file:
        pyarrow.parquet.write_table(pyarrow.table({"x": np.arange(8, dtype=np.float32) / 8}), file)
    rows = shardpoint.Parquet("memory://rounds/*.parquet")
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.5, use_ema=True, ema_momentum=0.5), "mse")
    for count in (2, epochs):
        run.fit(model, rows, batch_size=4, epochs=count, map=lambda row, seed: ([row["x"]], [-row["x"]]))
        with run.strategy.scope():
            model.optimizer.learning_rate.assign(model.optimizer.learning_rate.numpy() / 2)
    return model


def stored_callback(url, epochs):
    """What tests/stored holds of a KerasCallback that was told of one of two callbacks. It returns both."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    both = [keras.callbacks.EarlyStopping("loss", mode=mode, patience=99) for mode in ("min", "max")]
    saving = shardpoint.KerasCallback(url, callbacks=both[1:])
    model.fit(np.ones((4, 1)), np.zeros(4), epochs=epochs, callbacks=[*both, saving], verbose=0)
    return both


class _Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.ids = np.arange(12)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.ids[2 * index : 2 * index + 2]

    def on_epoch_end(self):
        np.random.shuffle(self.ids)


def stored_order(run, kind):
    """What tests/stored holds of a position in data that is shuffled at random. It returns its examples."""
    run.track(state=shardpoint.State())
    if kind == "pydataset":
        return [int(n) for batch in run.batches(_Shuffling()) for n in batch]
    data = tf.data.Dataset.range(12).shuffle(12).map(lambda n: (n, tf.random.uniform([]))).batch(2)
    return [int(n) for batch, _ in run.batches(data if kind == "pipeline" else lambda context: data) for n in batch]


def day_of_tokens(run, tokens):
    lookup = keras.layers.StringLookup(vocabulary=list(tokens))
    table = shardpoint.ShardedEmbedding(run, len(tokens) + 1, 2)
    return keras.Sequential([keras.Input((), dtype="string"), lookup, table])


def stored_table(run):
    """What tests/stored holds of a ShardedEmbedding. Row n ends as [n, n]."""
    with run.strategy.scope():
        model = day_of_tokens(run, "abc")
    run.track(model=model)
    for _ in run.steps():
        model.weights[0].assign(np.arange(4.0)[run.part(4), None] * [1, 1])


def stored_changed_rows(url):
    """What tests/stored holds of changed rows. It gives the table's values at each step."""
    table, values = tf.Variable(np.arange(18_000, dtype=np.float32).reshape(-1, 4) % 11), {}
    optimizer = keras.optimizers.SGD(1.0)
    optimizer.build([table])
    with shardpoint.Checkpointer(url, changed_rows=True, keep_last=2) as checkpointer:
        for step in (1, 2, 3):
            table.scatter_add(tf.IndexedSlices(tf.ones((45, 4)), tf.range(step, 4500, 100)))
            checkpointer.save(step, {"table": table, "optimizer": optimizer})
            values[step] = table.numpy()
    return values
