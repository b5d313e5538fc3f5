"""The same state and the same step, in each library, with its best documented settings."""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

Shapes = list[tuple[int, ...]]


def gpt2_with_adam(layers: int = 12, vocabulary: int = 50_257) -> Shapes:
    block: Shapes = [
        (768,),
        (768,),
        (768, 2304),
        (2304,),
        (768, 768),
        (768,),
        (768,),
        (768,),
        (768, 3072),
        (3072,),
        (3072, 768),
        (768,),
    ]
    return [(vocabulary, 768), (1024, 768), *block * layers, (768,), (768,)] * 3


def values(shape: tuple[int, ...]) -> Any:
    return np.random.default_rng(0).random(shape, np.float32)


def sync(folder: str) -> None:
    """For the libraries that do not."""
    for path in [Path(folder), *Path(folder).rglob("*")]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


class Contender:
    """`begin` returns when training may go on, and `finish` when the checkpoint is durable."""

    def __init__(self, shapes: Shapes, url: str, options: dict[str, Any]) -> None:
        self.url, self.options, self.saves = url, options, 0
        self.build(shapes)

    @property
    def folder(self) -> str:
        return f"{self.url}/{self.saves}"

    def build(self, shapes: Shapes) -> None: ...

    def step(self) -> None: ...

    def begin(self) -> None: ...

    def finish(self) -> None:
        sync(self.folder)

    def restore(self) -> None: ...

    def prepare(self) -> None:
        """Untimed, before each save."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.saves += 1


class Plain(Contender):
    """A copy into a reused buffer, one synced write, and one read with no check."""

    def build(self, shapes: Shapes) -> None:
        self.state = values((sum(int(np.prod(shape)) for shape in shapes),))
        self.buffer = self.state.copy()

    def step(self) -> None:
        self.state += 1

    def begin(self) -> None:
        self.buffer[:] = self.state

    def finish(self) -> None:
        os.makedirs(self.folder)
        Path(self.folder, "all").write_bytes(self.buffer.data)
        sync(self.folder)

    def restore(self) -> None:
        with open(f"{self.folder}/all", "rb") as file:
            file.readinto(self.state.data)


class TensorFlow(Contender):
    is_async = False

    def build(self, shapes: Shapes) -> None:
        import tensorflow as tf

        variables = [tf.Variable(values(shape)) for shape in shapes]
        self.root = tf.train.Checkpoint(variables=variables)
        self.settings = tf.train.CheckpointOptions(enable_async=self.is_async)
        ones = {shape: tf.ones(shape) for shape in set(shapes)}

        def step() -> None:
            for variable in variables:
                variable.assign_add(ones[tuple(variable.shape)], read_value=False)

        self._step = tf.function(step) if len(shapes) < 1000 else step

    def step(self) -> None:
        self._step()

    def begin(self) -> None:
        self.root.write(f"{self.folder}/state", self.settings)

    def finish(self) -> None:
        self.root.sync()
        sync(self.folder)

    def restore(self) -> None:
        self.root.read(f"{self.folder}/state").assert_existing_objects_matched()


class TensorFlowAsync(TensorFlow):
    is_async = True


class TensorFlowAndCopy(TensorFlow):
    """It has no s3://, so it goes by a local disk, unsynced. pyarrow copies faster than s3fs does."""

    def build(self, shapes: Shapes) -> None:
        from pyarrow import fs

        super().build(shapes)
        self.remote, self.url = self.url.removeprefix("s3://"), self.options["scratch"]
        self.s3 = fs.S3FileSystem(
            access_key=self.options["key"],
            secret_key=self.options["secret"],
            endpoint_override=self.options["endpoint_url"],
            region="us-east-1",
        )

    def finish(self) -> None:
        from pyarrow import fs

        fs.copy_files(self.folder, self.remote, destination_filesystem=self.s3, chunk_size=16 << 20)

    def restore(self) -> None:
        from pyarrow import fs

        fs.copy_files(self.remote, self.folder, source_filesystem=self.s3, chunk_size=16 << 20)
        super().restore()


class Shardpoint(TensorFlow):
    def build(self, shapes: Shapes) -> None:
        import shardpoint

        super().build(shapes)
        options = {name: value for name, value in self.options.items() if name != "scratch"}
        self.checkpointer = shardpoint.Checkpointer(self.url, keep_last=1, storage_options=options)

    def prepare(self) -> None:
        """As for the others, the checkpoint before is deleted outside the timing."""
        from shardpoint.runs import garbage, log

        store = self.checkpointer._writer.store
        for folder in log.folders(store.names()):
            garbage.remove_folder(store, str(folder))
        self.saves += 1

    def begin(self) -> None:
        self.checkpointer.save(self.saves, self.root)

    def finish(self) -> None:
        self.checkpointer.wait()

    def restore(self) -> None:
        assert self.checkpointer.restore(self.root).step == self.saves


class PyTorch(Contender):
    """With a writing thread for each core. Its cached staging buffer needs an accelerator."""

    def build(self, shapes: Shapes) -> None:
        import torch
        import torch.distributed.checkpoint as dcp

        self.dcp, self.state = dcp, {str(n): torch.from_numpy(values(shape)) for n, shape in enumerate(shapes)}
        self.writer = dcp.FileSystemWriter(self.folder, thread_count=os.cpu_count() or 1)

    def step(self) -> None:
        for tensor in self.state.values():
            tensor.add_(1)

    def begin(self) -> None:
        self.pending = self.dcp.async_save(
            self.state, checkpoint_id=self.folder, storage_writer=self.writer, no_dist=True
        )

    def finish(self) -> None:
        self.pending.result()

    def restore(self) -> None:
        self.dcp.load(self.state, checkpoint_id=self.folder, no_dist=True)


class Orbax(Contender):
    """Asynchronous, and without compression. The step donates its buffers."""

    def build(self, shapes: Shapes) -> None:
        import jax
        import orbax.checkpoint as ocp

        self.jax, self.ocp = jax, ocp
        self.state = {str(n): jax.numpy.array(values(shape)) for n, shape in enumerate(shapes)}
        self._step = jax.jit(lambda state: jax.tree.map(lambda array: array + 1, state), donate_argnums=0)
        self.checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))

    def step(self) -> None:
        self.state = self.jax.block_until_ready(self._step(self.state))

    def begin(self) -> None:
        self.checkpointer.save(self.folder, self.state)

    def finish(self) -> None:
        self.checkpointer.wait_until_finished()
        sync(self.folder)

    def restore(self) -> None:
        arguments = self.ocp.checkpoint_utils.construct_restore_args(self.state)
        self.state = self.checkpointer.restore(self.folder, args=self.ocp.args.PyTreeRestore(restore_args=arguments))
