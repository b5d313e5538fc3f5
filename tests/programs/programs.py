"""Training functions that write down what each worker saw, and that can be told to fail."""

import hashlib
import json
import os
import random
import signal
import threading
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import shardpoint
from shardpoint.saving.capture import Plan
from shardpoint.stores.local import LocalBackend

EXAMPLES, BATCH, ROWS = 100, 20, 103


def local(variable):
    value = variable.value if isinstance(variable, keras.Variable) else variable
    return np.asarray(getattr(value, "_values", [value])[0])


def digest(variables):
    return hashlib.sha256(b"".join(local(variable).tobytes() for variable in variables)).hexdigest()[:16]


class Notes:
    """`out/orders.json` maps a step to what one worker does before it, once."""

    def __init__(self, run, out):
        self.run, self.out = run, Path(out)

    def write(self, kind, **fields):
        with open(self.out / f"notes-{self.run.rank}.jsonl", "a") as file:
            common = {"rank": self.run.rank, "workers": self.run.world_size, "step": self.run.step, "pid": os.getpid()}
            file.write(json.dumps({"kind": kind, "time": time.time(), **common, **fields}) + "\n")

    def obey(self):
        orders = json.loads((self.out / "orders.json").read_text())
        action, rank = orders.get(str(self.run.step), (None, None))
        time.sleep(orders.get("seconds a step", 0))
        done = self.out / f"done-{self.run.step}"
        if rank != self.run.rank or (done.exists() and action != "always die"):
            return None
        self.write("order", action=action)
        done.touch()
        if action in ("die", "always die", "freeze"):
            os.kill(os.getpid(), signal.SIGSTOP if action == "freeze" else signal.SIGKILL)
        if action == "raise":
            raise ValueError(f"a bug, beside {os.environ.get('MY_TOKEN')}")
        while action == "pause" and not (self.out / f"go-{self.run.step}").exists():
            time.sleep(0.02)
        if action in ("save", "stop"):
            getattr(self.run, action)()
        if action == "block writes":  # as on a hard NFS mount whose server is gone
            os.fsync = lambda descriptor: threading.Event().wait()
        if action == "edit":
            Path(__file__).write_text(Path(__file__).read_text() + "# edited\n")
        return action


def everything(run, out, width=8, table=False, diverge=False, export=None, token=None, ballast=500):
    """Weights, slots made on the first step, BatchNorm, dropout, a total, Python state and an augmentation."""
    notes = Notes(run, out)
    with run.strategy.scope():
        layers = [keras.layers.Dense(width), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
        model = keras.Sequential([keras.Input((4,)), *layers])
        wide = keras.Variable(lambda shape, dtype: tf.zeros(shape), (ballast, 100))
        optimizer, seen = keras.optimizers.Adam(0.01, global_clipnorm=1.0), keras.metrics.Sum(dtype="int32")
        rows = shardpoint.ShardedEmbedding(run, ROWS, 4) if table else None
    state = shardpoint.State(steps=0)
    run.track(model=model, wide=wide, optimizer=optimizer, seen=seen, state=state, **({"rows": rows} if table else {}))
    weights = [*model.trainable_variables, wide, *(rows.trainable_variables if table else ())]

    def describe(kind):
        own = [v for v in [*weights, *optimizer.variables] if "table" in v.path]
        shared = [v for v in [*weights, *optimizer.variables] if "table" not in v.path]
        with run.strategy.scope():
            total = int(seen.result())
        notes.write(
            kind,
            shared=digest(shared),
            own=digest([*model.non_trainable_variables, *seen.variables]),
            seed=local(model.non_trainable_variables[-1]).tolist(),
            rows=[local(variable).tolist() for variable in own],
            total=total,
            state=dict(state),
        )

    if run.resumed and table:  # so that the restored slots can be looked at before a step changes them
        with run.strategy.scope():
            optimizer.build(weights)
    describe("start")

    def replica_step(batch):
        with tf.GradientTape() as tape:
            x = batch["x"] + (rows(batch["id"]) if table else 0)
            losses = tf.reduce_mean((model(x, training=True) - x[:, :1] + tf.reduce_mean(wide)) ** 2, axis=1)
        run.minimize(optimizer, losses, weights, tape=tape)
        seen.update_state(tf.size(losses))
        return losses

    def augment(example, seed):
        return {"id": example["id"], "x": example["x"] + np.float32(seed % 100 / 1000), "seed": seed}

    data = {"id": np.arange(EXAMPLES), "x": np.random.default_rng(0).normal(size=(EXAMPLES, 4)).astype(np.float32)}
    step = tf.function(lambda batch: run.strategy.run(replica_step, args=(batch,)))
    for batch in run.batches(data, BATCH, map=augment):
        notes.obey()
        if diverge and run.rank == 1:
            wide.value._values[0].assign_add(tf.ones((500, 100)))
        run.log(loss=step(batch), number=run.step + 1)
        state["steps"] += 1
        shares = run.strategy.experimental_local_results(batch)
        notes.write(
            "step", examples=[[int(i), int(s)] for b in shares for i, s in zip(b["id"], b["seed"], strict=True)]
        )
    describe("end")
    counted = run.evaluate(lambda ids: {"mean": tf.cast(ids, tf.float64)}, np.arange(1001), 100)
    notes.write("evaluated", **counted)
    if run.rank == 0:
        print("printed by the function")
    if export:
        served = tf.Module()
        served.rows, served.embed = (
            rows,
            tf.function(lambda ids: rows(ids), input_signature=[tf.TensorSpec([None], tf.int64)]),
        )
        run.export(served, export)


def counting(run, out, swallows=False, stale_rank=None, hangs_in_restore=False, prints=0):
    """Quick steps, each with a collective. Its weights, which the first step makes, count the steps."""
    notes, module, plans = Notes(run, out), tf.Module(), []

    class Counter(shardpoint.State):
        def deserialize(self, text):
            if hangs_in_restore and not (notes.out / "hung").exists():
                (notes.out / "hung").touch()
                threading.Event().wait()
            super().deserialize(text)

    def missing(backend, path, *args, _open=LocalBackend.open):
        if ".data-00001" in path:
            raise FileNotFoundError(path)
        return _open(backend, path, *args)

    if run.rank == stale_rank:
        LocalBackend.open = missing
    if os.environ.get("DIES_ON_THIS_NODE") and run.resumed:
        os.kill(os.getpid(), signal.SIGKILL)
    Plan.__init__ = lambda *args, _init=Plan.__init__: (plans.append(1), _init(*args))[1]
    state = Counter(n=1000)
    run.track(module=module, state=state)
    try:
        for step in run.steps():
            if not hasattr(module, "weights"):
                with run.strategy.scope():
                    module.weights = tf.Variable(tf.zeros(50_000))
            if notes.obey() == "diverge":
                module.weights._values[0].assign_add(tf.ones(50_000))
            run.strategy.reduce("SUM", run.strategy.run(lambda: tf.constant(1.0)), None)
            module.weights.assign_add(tf.ones(50_000))
            state["n"] += 1
            run.log(number=step + 1)
            notes.write("step", id=run.id)
            print("." * prints, end="\n" * bool(prints))
    except:  # noqa: E722
        if not swallows:
            raise
        notes.write("swallowed")
    notes.obey()
    notes.write("end", plans=len(plans))


class Flaky(Exception):
    pass


def poisoned(run, out, fits=False, poison=(), flaky=(), width=8, rows=False):
    """One pass over 120 examples is 12 steps. Those in `flaky` cannot be read the first time."""
    notes, x = Notes(run, out), np.random.default_rng(0).normal(size=(120, 4)).astype(np.float32)
    x[list(poison)] = np.nan

    def read(example, seed):
        index = int(example[0])
        if index in flaky and not (notes.out / f"flaked-{index}").exists():
            (notes.out / f"flaked-{index}").touch()
            raise ConnectionResetError("the peer hung up") if index == flaky[0] else Flaky
        return (x[index], x[index, :1]) if fits else (index, x[index])

    with run.strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(width, name="first"), keras.layers.Dense(1)])
        optimizer, table = keras.optimizers.Adam(0.01), shardpoint.ShardedEmbedding(run, 120, 4) if rows else None
        model.compile(optimizer, "mse") if fits else None
    if fits:
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey()),
            keras.callbacks.TerminateOnNaN(),
        ]
        history = run.fit(
            model, (np.arange(120),), map=read, batch_size=10, epochs=2, shuffle=False, callbacks=callbacks
        )
        notes.write("end", weights=digest(model.variables), history=history.history)
        return
    run.track(model=model, optimizer=optimizer, best=tf.Variable(np.inf), **({"table": table} if rows else {}))

    def replica_step(ids, x):
        with tf.GradientTape() as tape:
            losses = (table(ids) - x) ** 2 if rows else (model(x) - x[:, :1]) ** 2
        run.minimize(optimizer, losses, (table if rows else model).trainable_variables, tape=tape)

    step = tf.function(lambda batch: run.strategy.run(replica_step, args=batch))
    for batch in run.batches((np.arange(120),), 10, map=read, shuffle=False):
        notes.obey()
        step(batch)
        notes.write("step", examples=batch[0].numpy().tolist())
    notes.write("end", weights=digest(model.variables + optimizer.variables))


def fitting(run, out, export):
    """Its validation labels are noise, so it soon gets worse there, lowers its rate, and stops early."""
    notes, random = Notes(run, out), np.random.default_rng(0)
    x = random.normal(size=(161, 4)).astype(np.float32)
    with run.strategy.scope():
        layers = [
            keras.layers.Dense(8),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    stopping = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2)
    orders = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: notes.obey())
    validation = x[100:], -x[100:, :1]
    history = run.fit(
        model,
        (x[:100], 3 * x[:100, :1]),
        batch_size=BATCH,
        validation_data=validation,
        callbacks=[orders, plateau, stopping],
    )
    run.export(model, export)
    outputs = np.asarray(model(x[:2])).tolist()
    notes.write(
        "end",
        weights=digest(model.variables + model.optimizer.variables),
        history=history.history,
        stopped=stopping.stopped_epoch,
        inputs=x[:2].tolist(),
        outputs=outputs,
    )


def scripted(run, out):
    """A script with no thought for workers, except that the last one alone stops it."""
    notes, x = Notes(run, out), np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)

    def draw(batch, logs):
        notes.obey()
        own = [float(tf.random.normal([])), float(keras.random.normal([])), run.rng.random()]
        notes.write("drawn", own=own, shared=[random.random(), np.random.rand()])
        model.stop_training = run.step == 10 and run.rank == run.world_size - 1

    with run.strategy.scope():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"])
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_begin=draw),
            keras.callbacks.CSVLogger(f"{out}/log.csv"),
            keras.callbacks.ModelCheckpoint(f"{out}/best.keras", "loss", save_best_only=True),
        ]
        run.fit(model, x, x[:, :1], epochs=9, batch_size=8, callbacks=callbacks)
        if run.rank == 0:
            assert model.predict(x, verbose=0).shape == (32, 1)
            model.save(f"{out}/last.keras")
    model.load_weights(f"{out}/best.keras")
    notes.write("end", loss=model.evaluate(x, x[:, :1], verbose=0))


def piped(run, out, mistake=None):
    """Worker 0's pipeline is the longer one."""
    notes = Notes(run, out)
    run.track(state=shardpoint.State())

    def own(context):
        numbers = tf.data.Dataset.range(100 * context.input_pipeline_id, 100 * context.input_pipeline_id + 50)
        return numbers.take(9 - 4 * context.input_pipeline_id).shuffle(9).batch(2)

    sharded = tf.data.Dataset.range(20).shard(run.world_size, run.rank).batch(4)
    for batch in run.batches(sharded if mistake else own):
        notes.obey()
        notes.write("step", examples=batch.numpy().tolist())


def streaming(run, out):
    notes = Notes(run, out)
    stream = iter(tf.data.Dataset.range(1000).shard(run.world_size, run.rank).shuffle(20, seed=1))
    big = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    late = tf.Module()
    run.track(stream=stream, big=big, late=late)

    @tf.function
    def count():
        if not hasattr(late, "count"):
            with run.strategy.scope():
                late.count = tf.Variable(0)
        return late.count.assign_add(1)

    for step in run.steps():
        notes.obey()
        run.strategy.reduce("SUM", run.strategy.run(lambda: tf.constant(1.0)), None)  # in step, as training would be
        if step == 0:
            big.insert(tf.range(10_000, dtype=tf.int64), tf.fill([10_000], tf.constant(run.rank, tf.int64)))
        notes.write("step", item=int(next(stream)), big=int(big.lookup(tf.constant(5, tf.int64))), count=int(count()))


def one_update(run, out):
    """A batch of 64 with masks, clipping, accumulation, and an overflow on one replica."""
    notes, random = Notes(run, out), np.random.default_rng(0)
    inner = keras.optimizers.SGD
    with run.strategy.scope():
        optimizers = [
            inner(0.1, clipnorm=0.1),
            inner(0.1, gradient_accumulation_steps=2),
            keras.optimizers.LossScaleOptimizer(inner(0.1), 4.0),
        ]
        weights = [keras.Variable(np.ones((4, 3), np.float32)) for _ in optimizers]
        rows, by_rows = shardpoint.ShardedEmbedding(run, 2, 3), keras.optimizers.Adam(0.1, global_clipnorm=0.1)
    run.track(weights=weights, optimizers=optimizers, rows=rows, by_rows=by_rows)

    def replica_step(batch, spoil):
        ids, x, mask = batch
        for weight, optimizer in zip(weights, optimizers, strict=True):
            with tf.GradientTape() as tape:
                scale = tf.where((ids == 5) & spoil, np.inf, 1.0)[:, None] if optimizer is optimizers[-1] else 1.0
                losses = tf.square(x @ weight) * scale
            run.minimize(optimizer, losses, [weight], tape=tape, weights=mask)
        with tf.GradientTape() as tape:
            losses = tf.square(rows(ids % 2) - x[:, :3])
        run.minimize(by_rows, losses, rows.trainable_variables, tape=tape)
        return losses

    step = tf.function(lambda *args: run.strategy.run(replica_step, args=args))
    data = np.arange(64), random.normal(size=(64, 4)).astype(np.float32), random.random((64, 3)) < 0.7
    for batch in run.batches(data, 64):
        run.log(loss=step(batch, tf.constant(run.step == 1)))
    table = np.asarray(rows(tf.range(2))).tolist()
    notes.write(
        "end",
        weights=[local(weight).tolist() for weight in weights],
        table=table,
        scale=float(local(optimizers[-1].dynamic_scale)),
    )


def devices(run, out):
    with run.strategy.scope():
        weight = tf.Variable(1.0)
    run.track(weight=weight)
    for _ in run.steps():
        pass
    Notes(run, out).write("end", devices=[copy.device for copy in weight._values])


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


def stored_frozen(run, epochs):
    """What tests/stored holds of a frozen layer. It returns the best weights, which are those of the first epoch."""
    with run.strategy.scope():
        base = keras.layers.Dense(130, kernel_initializer="identity", trainable=False)
        model = keras.Sequential([keras.Input((130,)), base, keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile(keras.optimizers.SGD(1e-3), "mse")
    stopping = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    run.fit(model, np.ones((4, 130), np.float32), np.ones(4, np.float32), epochs=epochs, callbacks=[stopping])
    return stopping.best_weights


def on_accelerators(run, out):
    """What a GPU is particular about: memory growth, repeated rows, and a gradient in bfloat16."""
    for gpu in tf.config.list_physical_devices("GPU"):
        tf.config.experimental.set_memory_growth(gpu, True)
    notes = Notes(run, out)
    with run.strategy.scope():
        layers = [keras.layers.Embedding(20_000, 64), keras.layers.Dense(1, dtype="bfloat16")]
        model, optimizer = keras.Sequential([keras.Input((64,), dtype="int32"), *layers]), keras.optimizers.Adam()
        optimizer.build(model.weights)
    run.track(model=model, optimizer=optimizer)
    notes.write("start", weights=digest(model.weights + optimizer.variables))

    def replica_step(ids):
        with tf.GradientTape() as tape:
            losses = (tf.cast(model(ids), tf.float32) - tf.random.normal([tf.shape(ids)[0], 64, 1])) ** 2
        run.minimize(optimizer, losses, model.weights, tape=tape)

    step = tf.function(lambda ids: run.strategy.run(replica_step, args=(ids,)))
    for ids in run.batches(np.random.default_rng(0).integers(0, 20, (1000, 64), np.int32), 500):
        notes.obey()
        step(ids)
    notes.write("end", weights=digest(model.weights + optimizer.variables))


def growing(run, out):
    """The second step makes an optimizer's slots and a large layer. After a resume the slots are made beforehand."""
    import tf_keras

    with run.strategy.scope():
        weight, optimizer, late = tf.Variable(1.0), tf_keras.optimizers.legacy.Adam(), keras.layers.Dense(1)
        optimizer.iterations.assign(0)
        optimizer._create_hypers()
        if run.resumed:
            optimizer._create_slots([weight])
    run.track(weight=weight, optimizer=optimizer, late=late)
    Notes(run, out).write("start", slot=local(optimizer.get_slot(weight, "m")).item() if run.resumed else None)
    for step in run.steps():
        if step == 1 and not run.resumed:
            with run.strategy.scope():
                late.build((1, 100_000))
                optimizer._create_slots([weight])
                optimizer.get_slot(weight, "m").assign(5.0)
