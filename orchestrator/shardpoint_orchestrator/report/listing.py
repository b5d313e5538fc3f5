"""Checkpoints, their contents and their differences, laid out for people."""

from collections.abc import Iterator, Sequence
from typing import Any

from shardpoint.format.graph import ATTRIBUTES
from shardpoint.format.records import as_numbers
from shardpoint.format.replicas import EXTRA
from shardpoint.plan.reports import GRAPH_KEY
from shardpoint.runs.comparing import Difference
from shardpoint.runs.reader import CheckpointReader
from shardpoint_orchestrator.output import size


def table(rows: Sequence[Sequence[str]], right: Sequence[int] = ()) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        (cell.rjust(w) if n in right else cell.ljust(w) for n, (cell, w) in enumerate(zip(row, widths, strict=True)))
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)


def checkpoint_table(checkpoints: list[dict[str, Any]]) -> str:
    rows = [["STEP", "SAVED (UTC)", "SIZE", "WORKERS", "STATE", "METRICS"]]
    for info in checkpoints:
        metrics = "  ".join(f"{name} {value:.4f}" for name, value in sorted(as_numbers(info["metrics"]).items()))
        saved, state = f"{info['time']:%Y-%m-%d %H:%M:%S}", info["state"] + ", best" * info["best"]
        rows.append([str(info["step"]), saved, size(info["size"]), str(info["workers"]), state, metrics])
    return table(rows, right=(0, 2, 3))


def _described(reader: CheckpointReader) -> dict[str, tuple[str, str]]:
    """Gives each key's name, and the detail in it. TensorFlow's checkpoints have those in their graph alone."""
    graph, catalog = reader.graph() if reader.is_foreign else None, reader.catalog
    known = {key: (name, catalog.detail(key)) for key, name in catalog.names.items()}
    for node, path in ((graph.nodes[number], path) for number, path in graph.paths().items()) if graph else ():
        for attribute, key in node.values.items():
            known[key] = f"{path} ({node.full_name or attribute})", node.full_name or attribute

    def describe(key: str) -> tuple[str, str]:
        _, whose, plain = key.split("/", 2) if key.startswith(EXTRA) and key.count("/") > 1 else ("", "", key)
        if key not in known and plain in known:
            return f"{known[plain][0]} [{'each replica' if whose == 'replicas' else whose}]", known[plain][1]
        return known.get(key, (key.replace(ATTRIBUTES, "/"), ""))

    return {key: describe(key) for key in reader.tensors}


def names(reader: CheckpointReader) -> dict[str, str]:
    return {key: name for key, (name, _) in _described(reader).items()}


def contents(reader: CheckpointReader) -> dict[str, Any]:
    described, manifest = _described(reader), reader.manifest
    tensors = [
        {
            "key": key,
            "name": described[key][0],
            "detail": described[key][1],
            "dtype": tensor.dtype,
            "shape": list(tensor.shape),
            "size": tensor.nbytes,
            "slices": len(tensor.pieces),
            "changed_rows": tensor.has_changes,
        }
        for key, tensor in reader.tensors.items()
        if key != GRAPH_KEY
    ]
    details = (
        {
            **manifest.progress.model_dump(),
            **manifest.layout.model_dump(),
            "metrics": manifest.metrics,
            "non_finite": manifest.non_finite,
        }
        if manifest
        else {}
    )
    return {
        "prefix": reader.files.url,
        **details,
        "size": sum(t.nbytes for t in reader.tensors.values()),
        "tensors": tensors,
    }


def tree(contents: dict[str, Any]) -> str:
    root: dict[str, Any] = {}
    for tensor in contents["tensors"]:
        *parents, leaf = tensor["name"].split("/", min(tensor["name"].count("/") - tensor["detail"].count("/"), 64))
        branch = root
        for parent in parents:
            branch = branch.setdefault(f"{parent}/", {})
        branch[leaf + ", stored with changed rows" * tensor["changed_rows"]] = (
            tensor["dtype"],
            str(tensor["shape"]),
            tensor["size"],
        )
    heading = [contents["prefix"], f"{len(contents['tensors'])} tensors, {size(contents['size'])}"]
    if "step" in contents:
        heading[1] = (
            f"step {contents['step']}, from {contents['workers']} x {contents['devices']} replicas: {heading[1]}"
        )
    if contents.get("non_finite"):
        heading.append(f"not finite: {contents['non_finite']}")
    return "\n".join([*heading, table(list(_branches(root, "")), right=(3,))])


def _total(node: Any) -> int:
    return sum(map(_total, node.values())) if isinstance(node, dict) else int(node[2])


def _branches(branch: dict[str, Any], indent: str) -> Iterator[list[str]]:
    def in_order(name: str) -> tuple[int, str]:
        first = name.replace("/", " ").partition(" ")[0]
        return int(first) if first.isdecimal() and len(first) < 19 else -1, name

    for position, name in enumerate(sorted(branch, key=in_order), 1):
        node, is_last = branch[name], position == len(branch)
        stem = indent + ("`- " if is_last else "|- ")
        if isinstance(node, dict):
            yield [stem + name, "", "", size(_total(node))]
            yield from _branches(node, indent + ("   " if is_last else "|  "))
        else:
            yield [stem + name, node[0], node[1], size(node[2])]


def difference_lines(found: list[Difference], compared: int) -> str:
    def describe(difference: Difference) -> str:
        if difference.kind != "values":
            return difference.detail or difference.kind
        by = "" if difference.max_difference is None else f", by at most {difference.max_difference:.3g}"
        return f"{difference.differing:,} of {difference.elements:,} elements differ{by}"

    if not found:
        return f"All {compared} tensors are equal, bit for bit"
    return (
        table([[difference.name, describe(difference)] for difference in found])
        + f"\n{len(found)} of {compared} tensors differ"
    )
