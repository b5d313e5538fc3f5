"""Writing a checkpoint's weights as safetensors, in the layout of the Hugging Face model hub."""

import json
import logging
import mmap
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import safetensors
import safetensors.numpy

from shardpoint.errors import StorageError, UsageError
from shardpoint.format.dtypes import DTYPES, ENCODED
from shardpoint.format.safetensors import INDEX_SUFFIX, PATHS, SUFFIX, VOCABULARIES
from shardpoint.format.values import Value, encode
from shardpoint.plan.weights import in_groups, weights_of
from shardpoint.runs.reader import CheckpointReader
from shardpoint.stores.store import Store
from shardpoint.stores.threads import REMOTE_THREADS, in_parallel

logger = logging.getLogger("shardpoint")

FILE_BYTES = 5 * 10**9


def choose(reader: CheckpointReader, include: tuple[str, ...]) -> dict[str, str]:
    graph = reader.graph()
    keys = weights_of(reader.catalog, graph, include)
    for name, key in list(keys.items()):
        dtype = reader.tensors[key].dtype
        if dtype in ENCODED:
            logger.warning("%s is left out, as safetensors holds only numbers", name)
            del keys[name]
        elif not _is_supported(dtype):
            label = reader.catalog.name(key)
            raise UsageError(f"safetensors cannot hold the {dtype} of {label}. Leave it out with --include '!PATH'")
    if not keys:
        raise UsageError(f"{reader.files.url} has no weights" + " that the include rules select" * bool(include))
    return keys


def _is_supported(dtype: str) -> bool:
    try:
        safetensors.TensorSpec(dtype=DTYPES[dtype].numpy.name, shape=[0], data_ptr=1, data_len=0)
    except (safetensors.SafetensorError, ValueError):
        return False
    return True


def write(
    reader: CheckpointReader, keys: dict[str, str], store: Store, stem: str, advance: Callable[[int], None]
) -> list[str]:
    """Gives the names of the files. One file's tensors are in memory at a time."""
    sizes = {name: reader.tensors[key].nbytes for name, key in keys.items()}
    groups, index = in_groups(sizes, FILE_BYTES), stem + INDEX_SUFFIX
    parts = [f"{stem}-{n + 1:05d}-of-{len(groups):05d}{SUFFIX}" for n in range(len(groups))]
    files = dict(zip(parts if len(groups) > 1 else [stem + SUFFIX], groups, strict=True))
    if len(files) > 1:
        store.delete(index)  # or it would join the parts of two exports, should this one be cut short
    metadata = _metadata(reader, keys)
    for file, names in files.items():
        _write_file(reader, {name: keys[name] for name in names}, metadata, store, file, advance)
    written = list(files)
    if len(files) > 1:
        places = {name: file for file, names in files.items() for name in names}
        content = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        store.write(index, json.dumps(content, indent=2).encode())
        written.append(index)
    earlier = re.compile(rf"{re.escape(stem)}(-\d{{5}}-of-\d{{5}})?{re.escape(SUFFIX)}(\.index\.json)?")
    for name in store.names():
        if earlier.fullmatch(name) and name not in written:
            store.delete(name)
    return written


def _metadata(reader: CheckpointReader, keys: dict[str, str]) -> dict[str, str]:
    metadata = {"step": str(reader.manifest.progress.step)} if reader.manifest else {}
    if graph := reader.graph():  # Keras numbers its own names anew each time that a process builds the model.
        nodes = {path: graph.nodes[node] for node, path in graph.paths().items()}
        paths = {key: path for path, node in nodes.items() for key in node.values.values()}
        metadata[PATHS] = json.dumps({name: paths[key] for name, key in keys.items()})
        vocabularies = {}
        for path, key in ((path, node.values["tokens"]) for path, node in nodes.items() if "tokens" in node.values):
            tokens = Value(reader.tensors[key].dtype, reader.read(key))
            vocabularies[path] = tokens.array.size, encode(tokens).crc
        metadata |= {VOCABULARIES: json.dumps(vocabularies)} if vocabularies else {}
    return metadata


def _write_file(
    reader: CheckpointReader,
    keys: dict[str, str],
    metadata: dict[str, str],
    store: Store,
    file: str,
    advance: Callable[[int], None],
) -> None:
    """Writes through a scratch file, which the library fills without a copy in memory."""

    def read(key: str) -> object:
        array = reader.read(key)
        advance(array.nbytes)
        return array

    try:
        folder = None if store.backend.remote else Path(store.url)  # the usual temporary folder may be in memory
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".shardpoint-export-", dir=folder) as scratch:
            arrays = dict(zip(keys, in_parallel(read, list(keys.values()), REMOTE_THREADS), strict=True))
            safetensors.numpy.save_file(arrays, Path(scratch, "part"), metadata or None)  # type: ignore[arg-type]
            del arrays
            with open(Path(scratch, "part"), "rb") as part:
                store.write(file, memoryview(mmap.mmap(part.fileno(), 0, access=mmap.ACCESS_READ)))
    except (OSError, safetensors.SafetensorError) as error:
        raise StorageError(f"cannot write {store.url_of(file)}: {getattr(error, 'strerror', None) or error}") from None
