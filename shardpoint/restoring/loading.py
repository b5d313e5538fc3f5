"""Moving stored values into variables: checked first, verified as they are read, a bounded amount at a time."""

import functools
import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from shardpoint.adapters.handles import assign, read_replica
from shardpoint.format.dtypes import DTYPES, ENCODED, Array
from shardpoint.format.graph import ATTRIBUTES
from shardpoint.format.placement import PerReplica, Placement, Reduction, Sharded
from shardpoint.format.replicas import EXTRA, from_primary, replicas_key, worker_key
from shardpoint.format.slices import Slice
from shardpoint.format.values import Value
from shardpoint.group.rank import Rank
from shardpoint.objects import pages
from shardpoint.objects.resources import Hooked, LooseVariable, Opaque, Primary, Resource, Variable
from shardpoint.objects.tensors import RestoreBuffer, copy_slice, to_tensor
from shardpoint.plan.reads import ReadItem
from shardpoint.plan.reports import GRAPH_KEY
from shardpoint.restoring import exchange as exchanges
from shardpoint.restoring.exchange import Exchange
from shardpoint.runs.reader import CheckpointReader

_BATCH_BYTES = 128 << 20
_HOW_TO_GROW = (
    ". If it is a table that has grown, pass grow=True to shardpoint.restore, or start from it with init_from.grow"
)


class Rows(NamedTuple):
    """Says which stored row each row of a variable gets."""

    axis: int
    stored: int  # how many there are
    of_tokens: Array | None = None  # the stored row of each token, or -1 for a new one. None where all keep their place
    tokens: tuple[int, int] | None = None  # how many there were, and are
    fresh: Variable | None = None  # what the other rows are taken from, if they do not keep their values

    def sources(self, first: int, count: int) -> Array:
        """Gives -1 for a row that keeps its value."""
        own = np.arange(first, first + count)
        if self.of_tokens is None:
            return np.where(own < self.stored, own, -1)
        return np.where(own < len(self.of_tokens), self.of_tokens[np.minimum(own, len(self.of_tokens) - 1)], -1)


class LoadTask(NamedTuple):
    resource: Resource
    key: str  # for an opaque resource, how its keys begin
    rows: Rows | None = None  # of a table that has grown


def _handed_over(buffers: list[RestoreBuffer]) -> Iterator[RestoreBuffer]:
    """Keeps none that it has given, or a variable's first update would copy the tensor that it adopted."""
    buffers.reverse()
    while buffers:
        yield buffers.pop()


class Loader:
    def __init__(self, reader: CheckpointReader, rank: Rank, may_grow: bool = False) -> None:
        self.may_grow = may_grow
        self._reader, self._rank, self._tensors = reader, rank, reader.tensors
        manifest = reader.manifest
        self._same_workers = reader.is_foreign or (
            manifest is not None and manifest.layout.workers == rank.layout.workers
        )
        self._same_layout = manifest is not None and manifest.layout == rank.layout
        self._sharded = set(manifest.sharded if manifest else ())
        self._held: dict[str, tuple[Slice, RestoreBuffer]] = {}
        self._used: set[str] = set()
        self.is_for_several = False  # restores, so that it keeps what it holds
        self._own_prefix = worker_key("", rank.number)

    def problem(self, task: LoadTask) -> str | None:
        """Gives why the stored value does not fit, in words that follow the resource's name."""
        resource, key, rows = task
        if isinstance(resource, Variable):
            before = Slice.whole(resource.shape).along(rows.axis, 0, rows.stored).shape if rows else resource.shape
            return self._misfit(key, resource.dtype, before)
        for ending, value in resource.read().items():
            shape = resource.replicas[0].shape if isinstance(resource, LooseVariable) else None
            if misfit := self._misfit(key + ending, value.dtype, shape):
                return misfit
        return None

    def _misfit(self, key: str, dtype: str, shape: Any) -> str | None:
        stored = self._tensors.get(key)
        if stored is None:
            return f"needs {key}, which the checkpoint lacks"
        if stored.dtype == dtype and (
            shape in (None, stored.shape) or tf.TensorShape(shape).is_compatible_with(stored.shape)
        ):
            return None
        wanted = dtype if shape is None else f"{dtype}{list(shape)}"
        problem = f"is {wanted}, but the stored {self._reader.catalog.name(key)} is {stored.dtype}{list(stored.shape)}"
        is_longer = isinstance(shape, tuple) and () != shape[1:] == stored.shape[1:] and shape > stored.shape
        return problem + _HOW_TO_GROW * (is_longer and stored.dtype == dtype and not self.may_grow)

    def is_bound_to_layout(self, task: LoadTask) -> bool:
        """Tells whether it is state of each worker's own, saved by another number of workers."""
        resource, prefix, _ = task
        if isinstance(resource, Variable) or self._same_workers:
            return False
        trackable = resource.trackable if isinstance(resource, Hooked) else None
        if isinstance(resource, Hooked) and resource.is_portable:
            return False
        return isinstance(trackable, tf.data.Iterator) or any(key.startswith(prefix) for key in self._differing)

    @functools.cached_property
    def _differing(self) -> set[str]:
        return {key.split("/", 2)[2] for key in self._tensors if key.startswith(f"{EXTRA}worker-")}

    @functools.cached_property
    def _by_prefix(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for key in self._tensors:
            groups[key.rpartition(ATTRIBUTES)[0] + ATTRIBUTES].append(key)
        return groups

    def is_large(self, tasks: Iterable[LoadTask]) -> bool:
        """Tells whether the stored values are more than is held in memory beside the variables."""
        return sum(self._tensors[item.key].nbytes for task in tasks for item in self._items(task)) > _BATCH_BYTES

    def load(self, tasks: Sequence[LoadTask], exchange: Exchange | None = None, in_place: bool = False) -> None:
        """`in_place` lets a large state be read straight into its variables, where damage is found only afterwards."""
        items = [self._items(task) for task in tasks]
        flat = [item for own in items for item in own]
        self._check_sizes(flat)
        homes: dict[int, tf.Variable] = {}
        if in_place and self.is_large(tasks):
            for (resource, _, _), own in zip(tasks, items, strict=True):
                if own and isinstance(resource, Variable) and not isinstance(resource.placement, PerReplica):
                    homes |= {id(item): part.replicas[0] for item, part in zip(own, resource.parts, strict=True)}
        fetched = self._fetch(flat, exchange, homes)
        for (resource, key, rows), own in zip(tasks, items, strict=True):
            buffers = [next(fetched) for _ in own]
            if not isinstance(resource, Variable):
                self._write_opaque(resource, key, own, buffers)
            elif rows:
                read = functools.partial(self._load_rows, resource, key, rows)
                exchange.together(read) if exchange else read()
            elif isinstance(resource.placement, PerReplica):
                self._assign_per_replica(resource, resource.placement.reduction, key, *buffers)
            else:
                for part, buffer in zip(resource.parts, buffers, strict=True):
                    assign(part.replicas, buffer.finished())
            for item in () if self.is_for_several else own:
                self._used.add(item.key.removeprefix(self._own_prefix))
                self._held.pop(item.key, None)
        next(fetched, None)  # the last batch, even if it is empty here

    def _load_rows(self, variable: Variable, key: str, rows: Rows) -> None:
        """Reads a bounded stretch of the stored rows at a time, and only the stretches that this worker needs."""
        for part, replicas in variable.parts:
            buffer = RestoreBuffer.allocate(variable.dtype, tuple(replicas[0].shape))
            copy_slice(read_replica(replicas[0]), Slice.whole(buffer.array.shape), buffer.array)
            if rows.fresh:
                box, (first_values, *_) = rows.fresh.parts[0]
                copy_slice(read_replica(first_values), part.relative_to(box), buffer.array[part.index_in(part)])
            sources = rows.sources(part.start[rows.axis], part.shape[rows.axis])
            places = np.flatnonzero(sources >= 0)
            places = places[np.argsort(sources[places], kind="stable")]
            wanted, out, done = sources[places], np.moveaxis(buffer.array, rows.axis, 0), 0
            most = max(_BATCH_BYTES * len(out) // max(buffer.array.nbytes, 1), 1)
            while done < len(wanted):
                first, stop = int(wanted[done]), int(np.searchsorted(wanted, wanted[done] + most))
                stretch = part.along(rows.axis, first - part.start[rows.axis], int(wanted[stop - 1]) + 1 - first)
                stored = np.moveaxis(self._reader.read(key, stretch), rows.axis, 0)
                out[places[done:stop]], done = stored[wanted[done:stop] - first], stop
            assign(replicas, buffer.finished())

    def hold_the_rest(self, exchange: Exchange | None, expected: Mapping[str, Placement]) -> None:
        """Reads what variables made later may need, while damage can still be answered by falling back.

        `expected` has the likely placement of some. A variable that wants another part reads that when it is made.
        """
        mine = self._own_prefix
        items = []
        for key, tensor in self._tensors.items():
            anothers = key.startswith(f"{EXTRA}worker-") and not key.startswith(mine)
            if key == GRAPH_KEY or anothers or key.removeprefix(mine).removeprefix(replicas_key("")) in self._used:
                continue
            rows = Sharded(tensor.shape, 0, self._rank.layout.workers) if key in self._sharded else None
            if isinstance(placement := expected.get(key, rows), Sharded):
                items.append(ReadItem(key, placement.box(self._rank.number), is_box=True))
            else:
                items.append(self._whole(key, common=not key.startswith((mine, replicas_key("")))))
        items.sort(key=lambda item: not item.common)
        self._check_sizes(items)
        self._held = {
            item.key: (item.slice, got) for item, got in zip(items, self._fetch(items, exchange), strict=True)
        }

    def drop(self, prefix: str) -> None:
        """Frees what it holds of the keys that begin so."""
        self._held = {key: held for key, held in self._held.items() if not key.startswith(prefix)}

    def _check_sizes(self, items: list[ReadItem]) -> None:
        if self._reader.manifest is None:
            self._reader.check_sizes(item.key for item in items if item.key not in self._held)

    def scalar(self, key: str) -> Any:
        return next(self._fetch([self._whole(key, common=False)], None)).array.item()

    def peek(self, task: LoadTask) -> dict[str, Value]:
        keys = [task.key] if isinstance(task.resource, Variable) else self._by_prefix[task.key]
        buffers = self._fetch([self._whole(key, common=False) for key in keys], None)
        return {key.removeprefix(task.key): Value(got.dtype, got.array) for key, got in zip(keys, buffers, strict=True)}

    def _whole(self, key: str, common: bool) -> ReadItem:
        return ReadItem(key, Slice.whole(self._tensors[key].shape), common=common)

    def _items(self, task: LoadTask) -> list[ReadItem]:
        resource, key, _ = task
        if task.rows:
            return []
        if not isinstance(resource, Variable):
            keys = [key + resource.ending] if isinstance(resource, LooseVariable) else self._by_prefix[key]
            is_own = self._same_workers and not isinstance(getattr(resource, "trackable", None), Primary)
            own = [worker_key(stored, self._rank.number if is_own else 0) for stored in keys]
            return [
                self._whole(mine if mine in self._tensors else k, common=False)
                for k, mine in zip(keys, own, strict=True)
            ]
        if not isinstance(resource.placement, PerReplica):
            common = not isinstance(resource.placement, Sharded)
            return [
                ReadItem(key, p.slice, None if common else tuple(p.replicas[0].shape), common, not common)
                for p in resource.parts
            ]
        stacked = self._tensors.get(replicas_key(key))
        count = len(resource.parts[0].replicas)
        if (
            stacked is None
            or not self._same_layout
            or stacked.shape != (self._rank.layout.workers * count, *resource.shape)
        ):
            return [self._whole(key, common=True)]
        rows = Slice.whole(stacked.shape).along(0, self._rank.number * count, count)
        return [self._whole(key, common=True), ReadItem(replicas_key(key), rows)]

    def _write_opaque(self, resource: Opaque, prefix: str, items: list[ReadItem], buffers: list[RestoreBuffer]) -> None:
        endings = [item.key.removeprefix(self._own_prefix).removeprefix(prefix) for item in items]
        resource.write({end: Value(got.dtype, got.array) for end, got in zip(endings, buffers, strict=True)})

    def _assign_per_replica(
        self,
        variable: Variable,
        reduction: Reduction,
        key: str,
        primary: RestoreBuffer,
        own: RestoreBuffer | None = None,
    ) -> None:
        replicas = variable.parts[0].replicas
        differed = replicas_key(key) in self._tensors
        for device, replica in enumerate(replicas):
            if own:
                value = own.array[device, ...]
            elif self._same_layout and not differed and reduction is not Reduction.SUM:
                value = primary.array
            else:
                value = from_primary(reduction, primary.array, self._rank.number * len(replicas) + device, differed)
            assign(
                (replica,), primary.finished() if value is primary.array else to_tensor(Value(variable.dtype, value))
            )

    def _fetch(
        self, items: list[ReadItem], exchange: Exchange | None, homes: Mapping[int, tf.Variable] = {}
    ) -> Iterator[RestoreBuffer]:
        """Batches end at the same needs on every worker, since they may hold a collective.

        `homes` has, by the id of an item, a variable whose memory it may be read into.
        """
        batch: list[ReadItem] = []
        size, resident = 0, pages.resident_bytes()
        for item in items:
            more = self._size_on_every_worker(item)
            if size and more and size + more > _BATCH_BYTES:
                yield from _handed_over(self._read(batch, exchange, homes))
                batch, size = [], 0
                gc.collect(0)  # the collector may be paused, and a store's client may leave replies in cycles
                pages.give_back_above(resident)
            batch.append(item)
            size += more
        yield from _handed_over(self._read(batch, exchange, homes))

    def _size_on_every_worker(self, item: ReadItem) -> int:
        tensor = self._tensors[item.key]
        if item.common:
            return item.slice.size * DTYPES[tensor.dtype].itemsize
        return tensor.nbytes // self._rank.layout.workers if item.is_box else 0

    def _read(
        self, items: list[ReadItem], exchange: Exchange | None, homes: Mapping[int, tf.Variable]
    ) -> list[RestoreBuffer]:
        buffers: list[RestoreBuffer] = []
        common: list[tuple[ReadItem, Array]] = []
        own: list[tuple[ReadItem, Array]] = []
        for item in items:
            dtype = self._tensors[item.key].dtype
            held_slice, held = self._held.get(item.key, (None, None))
            if held and held_slice == item.slice and held.array.shape == item.shape:
                buffers.append(held)
                continue
            home = homes.get(id(item))
            buffers.append(
                RestoreBuffer.allocate(dtype, item.shape)
                if home is None
                else RestoreBuffer.over(home, dtype, item.shape)
            )
            out = buffers[-1].array
            if item.shape != item.slice.shape:
                out[item.slice.shape[0] :] = 0
                out = out[: item.slice.shape[0]]
            if held and held_slice and held_slice.overlap(item.slice) == item.slice:
                out[...] = held.array[item.slice.index_in(held_slice)]
            else:
                (common if item.common and dtype not in ENCODED else own).append((item, out))
        if exchange and sum(out.nbytes for _, out in common) >= exchanges.MIN_BYTES:
            self._reader.fill(common, functools.partial(exchange.run, self._reader))
            common = []
        read = functools.partial(self._reader.fill, common + own)
        if exchange:
            exchange.together(read)
        else:
            read()
        return buffers
