"""Ordinary Keras scripts. Each takes the scope to build in and the function to fit with, and returns what it trained.

With `model.fit` they are the oracle for `run.fit`.
"""

import json
import os
import signal
from pathlib import Path

import keras
import numpy as np
from keras import callbacks, layers, optimizers

from . import (  # noqa: F401  (they add their scripts to the lists)
    architecture_scripts,
    generative_scripts,
    own_step_scripts,
    representation_scripts,
    stock_scripts,
    unusual_scripts,
)
from .method_parts import METHODS
from .random_scripts import RANDOM
from .script_parts import SCRIPTS, USUAL, X, Y, mlp, script


@script
def transfer_learning(scope, fit):
    stopping = callbacks.EarlyStopping("loss", min_delta=9.0, patience=1)
    with scope():
        base = mlp(3, "tanh")
        base.trainable = False
        model = keras.Sequential([keras.Input((4,)), base, layers.Dense(1)])
        model.compile(optimizers.RMSprop(0.01, epsilon=1e-3), "mse")
    model.evaluate(X, Y, verbose=0)
    head = fit(model, X, Y, **{**USUAL, "batch_size": 16}, callbacks=[stopping])
    base.trainable = True
    with scope():
        model.compile(optimizers.Adam(0.01, epsilon=1e-3), "mse", metrics=["mae"])
    whole = fit(model, X, Y, **{**USUAL, "epochs": 5}, initial_epoch=head.epoch[-1] + 1)
    whole.history["after"] = [
        *model.evaluate(X, Y, verbose=0),
        model.predict(X, verbose=0).mean(),
        stopping.stopped_epoch,
    ]
    return model, head, whole


@script
def teacher_and_student(scope, fit):
    with scope():
        teacher, student = mlp(), mlp()
        for model in (teacher, student):
            model.compile(optimizers.SGD(0.05, momentum=0.9), "mse")
    once = {**USUAL, "epochs": 1}
    first = fit(teacher, X, Y, **once)
    second = fit(student, X, teacher.predict(X, verbose=0), **once)
    return teacher, student, first, second, fit(teacher, X, -Y, **once)


def outcome(name, scope, fit):
    """All weights, and each History, as plain data."""
    keras.utils.set_random_seed(1)
    found = {}
    for number, thing in enumerate({**SCRIPTS, **METHODS, **RANDOM}[name](scope, fit)):
        if isinstance(thing, keras.Model):
            found |= {f"{number}/weight {place}": weight for place, weight in enumerate(thing.get_weights())}
        else:
            found |= {f"{number}/{key}": values for key, values in {**thing.history, "epoch": thing.epoch}.items()}
    return {key: np.asarray(values).tolist() for key, values in found.items()}


def train(run, out, names, kills=()):
    """The scripts in turn. The last worker dies once before each step in `kills`."""

    def fit(*args, callbacks=(), **kwargs):
        return run.fit(*args, callbacks=[*callbacks, *[killer] * bool(kills)], **kwargs)

    def kill(*_):
        done = Path(out, f"killed-{run.step}")
        if run.step in kills and run.rank == run.world_size - 1 and not done.exists():
            done.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    killer = callbacks.LambdaCallback(on_train_batch_begin=kill)
    outcomes = {name: outcome(name, run.strategy.scope, fit) for name in names}
    Path(out, f"outcomes-{run.rank}.json").write_text(json.dumps(outcomes))
