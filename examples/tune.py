"""Ray Tune searches for the digit classifier's learning rate, and ASHA stops the poor trials early.

Run it with `python -m examples.tune`. Each trial is a run of its own, so one that was stopped can be trained on.
"""

import sys
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler

import shardpoint

CONFIG = Path(__file__).absolute().parents[1] / "configs/digits.yaml"


def trial(config: dict[str, Any], folder: Path) -> None:
    def report(step: int, metrics: dict[str, float]) -> None:
        if "val_loss" in metrics:
            tune.report({"step": step, **metrics})  # this raises once ASHA stops the trial

    place = folder / f"rate-{config['rate']}"
    overrides = {
        "params.learning_rate": config["rate"],
        "params.export_url": place / "model",
        "checkpoint.url": place / "run",
    }
    shardpoint.launch(CONFIG, {**overrides, "workers.count": 1, "recovery.standby": False}, on_log=report)


def search(folder: Path, rates: list[float]) -> None:
    ray.init(include_dashboard=False)
    tuner = tune.Tuner(
        tune.with_resources(tune.with_parameters(trial, folder=folder), {"cpu": 2}),
        param_space={"rate": tune.grid_search(rates)},
        tune_config=tune.TuneConfig(metric="val_loss", mode="min", scheduler=ASHAScheduler(grace_period=2)),
        run_config=tune.RunConfig(name="tune", storage_path=str(folder), verbose=0),
    )
    for result in tuner.fit():
        loss, epochs = result.metrics["val_loss"], result.metrics["training_iteration"]
        print(f"rate {result.config['rate']}: val_loss {loss:.3f} after {epochs} epochs")


if __name__ == "__main__":
    search(
        Path(sys.argv[1] if sys.argv[1:] else "runs/search").absolute(),
        list(map(float, sys.argv[2:])) or [3e-3, 1e-3, 1e-5, 1e-6],
    )
