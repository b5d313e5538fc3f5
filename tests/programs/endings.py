"""Quick training functions, for runs that are disturbed, resized or ended."""

import os
import signal

import numpy as np
import tensorflow as tf

import shardpoint
from shardpoint.saving.capture import Plan
from shardpoint.stores.local import LocalBackend

from .notes import Notes, hang, in_this_process


def counting(run, out, swallows=False, stale_rank=None, hangs_in_restore=False, prints=0):
    """Quick steps, each with a collective. Its weights, which the first step makes, count the steps."""
    notes, module, plans = Notes(run, out), tf.Module(), []

    class Counter(shardpoint.State):
        def deserialize(self, text):
            if hangs_in_restore and not (notes.out / "hung").exists():
                (notes.out / "hung").touch()
                hang()
            super().deserialize(text)

    def missing(backend, path, *args, _open=LocalBackend.open):
        if ".data-00001" in path:
            raise FileNotFoundError(path)
        return _open(backend, path, *args)

    if run.rank == stale_rank:
        in_this_process(LocalBackend, "open", missing)
    if os.environ.get("DIES_ON_THIS_NODE") and run.resumed:
        os.kill(os.getpid(), signal.SIGKILL)
    in_this_process(Plan, "__init__", lambda *args, _init=Plan.__init__: (plans.append(1), _init(*args))[1])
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


def summing(run, out, poison=None):
    """Its state depends on the order of the batches. The example `poison` turns the last worker's last row NaN."""
    notes = Notes(run, out)
    with run.strategy.scope():
        total = tf.Variable(0.0)
    rows, factors = run.sharded_variable([7], initializer="zeros"), np.arange(7, dtype=np.float32)
    run.track(total=total, rows=rows)
    for ids in run.batches(np.arange(120), 12, shuffle=poison is None):
        notes.obey()
        own = tf.constant([np.sum(ids), np.sum(ids.numpy() == poison)], tf.float32)
        summed, is_poisoned = run.strategy.reduce("SUM", own, None).numpy()
        total.assign(total / 2 + summed)
        rows.assign(rows / 2 + np.where((factors == 6) & (is_poisoned > 0), np.nan, summed * factors)[run.part(7)])
        notes.write("step", examples=ids.numpy().tolist())
