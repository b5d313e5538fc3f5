"""The training functions of the benchmarks that need workers."""

import json
import os
import time
from collections import Counter
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.measure import memory, peak_growth


def note(out: str, **fields: Any) -> None:
    with open(f"{out}/notes.jsonl", "a") as file:
        file.write(json.dumps({"time": time.time(), "pid": os.getpid(), **fields}) + "\n")


def _counting_bytes() -> Counter[str]:
    """Of the tensors that this worker reads from the store and writes to it, from now on."""
    from shardpoint.stores.store import Store

    moved: Counter[str] = Counter()
    stream, write = Store.stream, Store.write
    Store.stream = lambda store, path, start, size, consume: (
        moved.update(read=size),
        stream(store, path, start, size, consume),
    )[1]
    Store.write = lambda store, path, data: (moved.update(written=len(data)), write(store, path, data))[1]
    return moved


def _bytes(variables: list[Any]) -> int:
    return sum(4 * int(np.prod(one.shape)) for one in variables if one.ndim)


def large_model(run: Any, out: str, shard: bool) -> None:
    """Its batch is tiny, so that a step is nearly all that sharding changes: the collectives and the update."""
    moved = _counting_bytes()
    with run.strategy.scope():
        layers = [keras.layers.Dense(2048, "tanh") for _ in range(24)]
        model, optimizer = keras.Sequential([keras.Input((2048,)), *layers]), keras.optimizers.Adam()
    run.track(model=model, optimizer=run.shard_optimizer(optimizer) if shard else optimizer)

    def replica_step(x: Any) -> None:
        with tf.GradientTape() as tape:
            losses = (model(x) - x) ** 2
        run.minimize(optimizer, losses, model.trainable_variables, tape=tape)

    step, seconds, peak = tf.function(lambda x: run.strategy.run(replica_step, args=(x,))), [], 0.0
    for x in run.batches(np.random.default_rng(0).normal(size=(96, 2048)).astype(np.float32), 24):
        began = time.perf_counter()
        step(x)
        seconds.append(time.perf_counter() - began)
        peak = memory("VmHWM")
    slots = _bytes(optimizer.variables)
    note(out, seconds=seconds, peak=peak, slots=slots, sharded=slots, replicated=_bytes(model.weights), **moved)


def large_variable(run: Any, out: str, axis: int) -> None:
    moved, variable = _counting_bytes(), run.sharded_variable((10_000, 10_000), axis=axis)
    run.track(variable=variable)
    for _ in run.steps():
        pass
    note(out, sharded=_bytes([variable]), replicated=0, **moved)


def moving(run: Any, out: str, megabytes: int, sharded: bool) -> None:
    import shardpoint

    moved = _counting_bytes()
    before, state = memory("VmRSS"), {}

    def build() -> None:
        with run.strategy.scope():
            if sharded:
                state["table"] = shardpoint.ShardedEmbedding(run, megabytes * 1000, 250)
            else:
                state["weights"] = [tf.Variable(tf.ones((2500, 1000))) for _ in range(megabytes // 10)]
        run.track(**state)

    peak = peak_growth(build)
    held = memory("VmRSS") - before
    for _ in run.steps():
        for weight in state.get("weights", ()):  # or the save would reuse the files of the last
            weight.assign_add(tf.ones(weight.shape))
    note(out, workers=run.world_size, step=run.step, peak=peak, held=held, **moved)


def alternating(run: Any, out: str, block: int) -> None:
    """The example's own loop. Blocks of steps with and without saving alternate, so that both meet the same noise."""
    from examples import language_model

    saving = run._attempt().saving
    snapshot, batches = saving.snapshot, run.batches

    def is_on(step: int) -> bool:
        return bool(step // block % 2)

    def timed_batches(*arguments: Any) -> Any:
        marks, saved_at = [], time.perf_counter()
        for batch in batches(*arguments):
            marks.append(time.perf_counter())
            if is_on(run.step) and run.step % block == 0 and marks[-1] > saved_at + 20:  # 10 s of it with saving
                run.save()
                saved_at += 20
            yield batch
        note(out, marks=marks)

    saving.snapshot = lambda afresh=False: snapshot(afresh) if afresh or is_on(run.step - 1) else None
    run.batches = timed_batches
    language_model.train(run)


def classifier() -> tuple[Any, Any]:
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(256, "relu"), keras.layers.Dense(10)])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)
    return model, optimizer


def waiting_step(strategy: Any, model: Any, optimizer: Any, out: str, rank: int) -> Any:
    """The same step under both: a plain TensorFlow update, after a wait as for an accelerator."""
    x, y = tf.constant(np.random.default_rng(rank).random((32, 64), np.float32)), tf.range(32) % 10

    def replica_step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    update = tf.function(lambda: strategy.run(replica_step))

    def step(number: int) -> None:
        began = time.perf_counter()
        time.sleep(0.25)
        update()
        note(out, rank=rank, step=number, seconds=time.perf_counter() - began)

    return step


def under_shardpoint(run: Any, out: str) -> None:
    with run.strategy.scope():
        model, optimizer = classifier()
    run.track(model=model, optimizer=optimizer)
    step = waiting_step(run.strategy, model, optimizer, out, run.rank)
    for number in run.steps():
        with run.recoverable():
            step(number + 1)
