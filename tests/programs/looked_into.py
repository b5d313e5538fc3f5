"""Programs that are slow, stuck, noisy or forgetful, for the commands that find out why."""

import ctypes
import os
import re
import time

import keras
import numpy as np
import tensorflow as tf

import shardpoint

from .notes import Notes

X = np.linspace(0, 1, 96, dtype=np.float32).reshape(48, 2)


def wait_for_labels(notes):
    notes.obey()


def backtrack():
    """It holds the interpreter, so no other thread can answer."""
    re.match(r"(a+)+b", "a" * 60)


def troubled(run, out, holds_interpreter=False):
    """Worker 1 is slow, obeys its orders, and crashes once at step 25."""
    notes, total = Notes(run, out), tf.Variable(0.0)
    run.track(total=total)

    @tf.function
    def step():
        total.assign_add(run.strategy.reduce("sum", run.strategy.run(lambda: tf.ones([])), None))

    for number in run.steps():
        time.sleep(0.03 * run.rank)
        wait_for_labels(notes)
        if number == 3:
            tf.print("the total is", total)
            print(f"my token is {os.environ['MY_TOKEN']}", end="\r" if run.rank else "\n")
        if number == 25 and run.rank and not notes.out.joinpath("crashed").exists():
            notes.out.joinpath("crashed").touch()
            if holds_interpreter:
                backtrack()
            os.write(2, b"the last words\n")
            ctypes.string_at(0)
        step()


def drilled(run, out, fault=""):
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        optimizer = keras.optimizers.SGD(0.1, momentum=0.5)
        optimizer.build(model.trainable_variables)
    state, count = shardpoint.State(count=0), 0
    run.track(model=model, optimizer=optimizer, state=state)

    @tf.function
    def step(x, target):
        with tf.GradientTape() as tape:
            losses = (model(x)[:, 0] - target) ** 2 * (run.strategy.num_replicas_in_sync if fault == "scaled" else 1)
        run.minimize(optimizer, losses, model.trainable_variables, tape=tape)

    for x in run.batches(X, 8):
        count += fault in ("counter", "unused counter")
        state["count"] += 1
        targets = {"counter": count, "random": np.random.rand(), "time": time.time() % 1}
        run.strategy.run(step, (x, tf.constant(targets.get(fault, state["count"]), tf.float32)))
    run.export(model, f"{out}/model")


def debugged(run, out, stops=False):
    with run.strategy.scope():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    pausing = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda *_: stops and breakpoint())
    writing = keras.callbacks.ModelCheckpoint(f"{out}/best.weights.h5", save_weights_only=True)
    run.fit(model, X, X[:, 0], batch_size=24, callbacks=[pausing, writing], verbose=0)
    run.export(model, f"{out}/model")
