"""Every worker of one command, and of the next, runs the same program on the same data."""

import json

from tests.support.runs import Project

SCRIPT = """
import json, os, random, shutil, signal, sys
from pathlib import Path
import numpy as np
import tensorflow as tf

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "library"))
import outer
from parts.factor import FACTOR

SPLITS = [
    np.random.permutation(99).tolist(), random.sample(range(99), 99), np.random.default_rng().permutation(99).tolist(),
    list({str(n) for n in range(99)}), tf.random.shuffle(tf.range(99)).numpy().tolist(),
]


def train(run, out):
    @tf.function
    def step():
        weight.assign_add(1.0 * FACTOR * outer.FACTOR)

    with run.strategy.scope():
        weight = tf.Variable(0.0)
    run.track(weight=weight)
    Path(out, f"splits-{os.getpid()}").write_text(json.dumps(SPLITS))
    for _ in run.steps():
        step()
        run.barrier()
        if run.step == 2 and run.rank == 0 and (HERE / "parts").exists():
            Path(__file__).write_text(Path(__file__).read_text().replace("1.0 *", "100.0 *"))
            (HERE / "late.py").write_text("half an edit(")
            Path(outer.__file__).write_text("FACTOR = 100")
            shutil.rmtree(HERE / "parts")
            os.kill(os.getpid(), signal.SIGKILL)
    import late

    Path(f"result-{run.rank}").write_text(str(float(weight.numpy()) * late.FACTOR))
"""


def test_an_edit_waits_for_the_next_command_and_an_unseeded_split_is_the_same_everywhere(project):
    run = project("script:train", steps=6, recovery={"standby": True, "snapshot_every": 1})
    run.config.write_text(run.config.read_text().replace(f"{Project.package}script", "script"))
    for name in ("parts/factor.py", "parts/__init__.py", "late.py", "../library/outer.py"):
        (run.folder / name).parent.mkdir(exist_ok=True)
        (run.folder / name).write_text("FACTOR = 1")
    (run.folder / "script.py").write_text(SCRIPT)
    log = run.run()
    assert [(run.folder / f"result-{rank}").read_text() for rank in range(2)] == ["6.0", "6.0"]
    assert log.count("warning") == 1, log
    first, *others = (json.loads(path.read_text()) for path in run.out.glob("splits-*"))
    assert others == [first] * 3
