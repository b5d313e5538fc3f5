"""Training functions with each kind of state and data that a resume must bring back."""

import keras
import numpy as np
import tensorflow as tf

import shardpoint

from .notes import Notes, digest, local

EXAMPLES, BATCH, ROWS = 100, 20, 103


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
