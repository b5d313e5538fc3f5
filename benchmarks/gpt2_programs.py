"""The GPT-2 example as the benchmarks run it: under Shardpoint, under Ray Train, and saved from one process."""

import functools
import json
import sys
import tempfile
from typing import Any

import keras
import tensorflow as tf

from benchmarks.contenders import sync
from benchmarks.measure import timed, warm_pages
from benchmarks.programs import note
from examples import gpt2_lora


def under_shardpoint(run: Any, out: str) -> None:
    """The example itself, with a note after each step."""

    def noted(batch: int, logs: Any) -> None:
        note(out, rank=run.rank, workers=run.world_size, step=run.step + 1)

    run.fit = functools.partial(run.fit, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=noted)])
    gpt2_lora.train(run, epochs=1000)


def under_ray_train(config: dict[str, Any]) -> None:
    """A loop, as Keras 3's model.fit fails on several workers. It too skips the pretrained weights on a resume."""
    from ray import train

    strategy, rank = tf.distribute.MultiWorkerMirroredStrategy(), train.get_context().get_world_rank()
    stored = train.get_checkpoint()
    with strategy.scope():
        model = gpt2_lora.build(load_weights=not stored)
        model.optimizer.build(model.trainable_variables)
    root = tf.train.Checkpoint(variables=[one.value for one in (*model.weights, *model.optimizer.variables)])
    if stored:
        with stored.as_directory() as folder:
            root.read(f"{folder}/state").assert_existing_objects_matched()

    def replica_step(x: Any, y: Any, weights: Any) -> None:
        with tf.GradientTape() as tape:
            loss = model.loss(y, model(x, training=True), weights)
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    step = tf.function(lambda batch: strategy.run(replica_step, args=batch))
    batches = iter(gpt2_lora.passages_of_text().shard(2, rank).repeat().batch(4).map(model.preprocessor))
    for number in range(int(model.optimizer.iterations.numpy()) + 1, 10**9):
        step(next(batches))
        note(config["out"], rank=rank, step=number)
        if number % config["every"] == 0:
            with tempfile.TemporaryDirectory() as folder:
                root.write(f"{folder}/state")
                train.report({}, train.Checkpoint.from_directory(folder) if rank == 0 else None)


def saves(scratch: str) -> dict[str, list[float]]:
    """The seconds of each durable save after the second. The two take turns, after the same update."""
    import shardpoint

    model = gpt2_lora.build()
    weights = model.trainable_variables
    checkpointer = shardpoint.Checkpointer(f"{scratch}/run", keep_last=9)
    model.optimizer.build(weights)
    stock = tf.train.Checkpoint(variables=[one.value for one in (*model.weights, *model.optimizer.variables)])
    seconds: dict[str, list[float]] = {"Shardpoint": [], "TensorFlow": []}
    for step in range(9):
        model.optimizer.apply([tf.ones(one.shape) for one in weights], weights)
        warm_pages(scratch, 700 << 20)
        seconds["Shardpoint"].append(timed(functools.partial(checkpointer.save, step, model), checkpointer.wait))
        folder = f"{scratch}/{step}"
        seconds["TensorFlow"].append(
            timed(functools.partial(stock.write, f"{folder}/state"), functools.partial(sync, folder))
        )
    return {name: each[2:] for name, each in seconds.items()}


if __name__ == "__main__":
    print(json.dumps(saves(sys.argv[1])))
