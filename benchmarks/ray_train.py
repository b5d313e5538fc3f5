"""The recovery benchmarks' models under Ray Train. It runs in the peers' environment."""

import sys
import tempfile
from typing import Any

import ray
from ray import train
from ray.train.tensorflow import TensorflowTrainer


def loop(config: dict[str, Any]) -> None:
    import tensorflow as tf

    from benchmarks.programs import classifier, waiting_step

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    with strategy.scope():
        model, optimizer = classifier()
    root, rank = tf.train.Checkpoint(model=model, optimizer=optimizer), train.get_context().get_world_rank()
    if stored := train.get_checkpoint():
        with stored.as_directory() as folder:
            root.read(f"{folder}/state").assert_existing_objects_matched()
    step = waiting_step(strategy, model, optimizer, config["out"], rank)
    for number in range(int(optimizer.iterations.numpy()) + 1, 10**9):
        step(number)
        if number % config["every"] == 0:
            with tempfile.TemporaryDirectory() as folder:
                root.write(f"{folder}/state")
                train.report({}, train.Checkpoint.from_directory(folder) if rank == 0 else None)


def gpt2(config: dict[str, Any]) -> None:
    from benchmarks.gpt2_programs import under_ray_train

    under_ray_train(config)


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, object_store_memory=256 << 20)
    settings = train.RunConfig(storage_path=f"{sys.argv[1]}/run", failure_config=train.FailureConfig(max_failures=-1))
    scaling, config = train.ScalingConfig(num_workers=2), {"out": sys.argv[1], "every": int(sys.argv[2])}
    TensorflowTrainer(
        gpt2 if sys.argv[3:] == ["gpt2"] else loop,
        train_loop_config=config,
        scaling_config=scaling,
        run_config=settings,
    ).fit()
