"""Executing a ray.data.Dataset, and what its plan shows. This has the private names that those need."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import ray

from shardpoint.protocol.worker import DataPlan
from shardpoint_workers.ray_data.repeatable import send_own_code_along

logger = logging.getLogger("shardpoint")


def _operators(last: Any) -> Iterator[Any]:
    yield last
    for earlier in last.input_dependencies:
        yield from _operators(earlier)


def _unordered(last: Any) -> Iterator[str]:
    """Names the operations whose rows come as their tasks happen to finish, unless a sort follows."""
    kind = type(last).__name__
    if kind in ("Aggregate", "Join", "Mix") or (kind == "Repartition" and last.keys):
        yield {"Join": "join", "Mix": "mix"}.get(kind, "groupby")
    for earlier in last.input_dependencies if kind != "Sort" else ():
        yield from _unordered(earlier)


def _inputs(source: Any) -> list[tuple[str, int | None]]:
    """Gives the names and sizes of the files that it reads, or else its number of rows."""
    if getattr(source, "filesystem", None) is None:
        known = source.infer_metadata()
        return [*((os.path.basename(path), None) for path in known.input_files or ()), ("", known.num_rows)]
    from pyarrow.fs import FileSelector, FileType

    found: list[Any] = []
    for info in source.filesystem.get_file_info(source.paths):
        is_folder = info.type == FileType.Directory
        found += source.filesystem.get_file_info(FileSelector(info.path, recursive=True)) if is_folder else [info]
    return [(info.base_name, info.size) for info in found if info.is_file and info.base_name[0] not in "._"]


def plan_of(dataset: Any) -> DataPlan:
    operators = list(_operators(last := dataset._logical_plan.dag))
    inputs = [one for source in operators if not source.input_dependencies for one in _inputs(source)]
    calls_python = any(getattr(one, "fn", None) is not None for one in operators)
    keys = [name for one in operators if hasattr(one, "sort_key") for name in one.sort_key.get_columns()]
    return DataPlan(sorted(map(repr, inputs)), calls_python, next(_unordered(last), None), keys)


def joined(blocks: list[Any]) -> Any:
    from ray.data._internal.arrow_ops import transform_pyarrow

    return transform_pyarrow.concat(blocks, promote_types=True, preserve_order=True)


def blocks(dataset: Any, passes: int) -> Iterator[Any]:
    """Executes it, and gives its blocks as Arrow tables. Its shuffles take the seeds of that pass."""
    send_own_code_along()
    dataset.context.execution_options.preserve_order = True
    dataset.context._execution_idx = passes
    groups = (group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED")
    held = sum(bundle.get("CPU", 0) for group in groups for bundle in group["bundles"].values())
    if ray.cluster_resources().get("CPU", 0) < held + 1:
        logger.warning(
            "Ray Data waits for a CPU, as all of the cluster's are reserved. Add nodes, or lower workers.cpus"
        )
    yield from dataset.iter_batches(batch_size=None, batch_format="pyarrow")
