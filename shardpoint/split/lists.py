"""The rules for the lists in which loops and branches keep tensors. A list has the layout of its elements."""

from dataclasses import dataclass

from shardpoint.split.layouts import Labels, Rule
from shardpoint.split.lengths import Number
from shardpoint.split.program import Node, Value

_ELEMENT = range(16)  # the axes of an element, whose rank an empty list does not know
_STACKED = [None, *_ELEMENT]
# For each op: the inputs that are lists or elements, and the input that is an element's shape.
_INPUTS: dict[str, tuple[tuple[int, ...], int | None]] = {
    "EmptyTensorList": ((), 0),
    "TensorListReserve": ((), 0),
    "TensorListFromTensor": ((), 1),
    "TensorListStack": ((0,), 1),
    "TensorListGetItem": ((0,), 2),
    "TensorListSetItem": ((0, 2), None),
    "TensorListPushBack": ((0, 1), None),
    "TensorListPopBack": ((0,), 1),
    "TensorListResize": ((0,), None),
    "OptionalNone": ((), None),
    "OptionalFromValue": ((0,), None),
    "OptionalGetValue": ((0,), None),
}
_KEEPING_NUMBERS = ("TensorListPushBack", "TensorListPopBack", "OptionalFromValue", "OptionalGetValue")


def rule_of(node: Node) -> Rule | None:
    if node.type in ("AddN", "ZerosLike"):
        return Labels(node, dict.fromkeys(range(len(node.inputs)), _ELEMENT), [_ELEMENT])
    if node.type not in _INPUTS or (node.type.startswith("Optional") and len(node.inputs) * len(node.outputs) > 1):
        return None
    places, shape = _INPUTS[node.type]
    inputs = {0: _STACKED} if node.type == "TensorListFromTensor" else dict.fromkeys(places, _ELEMENT)
    outputs = [_STACKED if node.type == "TensorListStack" else _ELEMENT] * len(node.outputs)
    return Labels(node, dict(inputs), outputs, shapes={} if shape is None else {shape: _ELEMENT})


@dataclass(frozen=True)
class Facts:
    """Holds what is known of a tensor, or of every element of a list, in a form that can be compared."""

    sizes: tuple[Number, ...] | None = None
    numbers: tuple[Number, ...] | None = None
    is_blank: bool = False

    @staticmethod
    def of(value: Value) -> "Facts":
        is_short = value.numbers is not None and value.numbers.ndim < 2
        return Facts(value.sizes, tuple(value.numbers.flat) if is_short else None, value.is_blank)  # type: ignore[union-attr]

    def __or__(self, other: "Facts") -> "Facts":
        """Keeps what holds for both."""
        if self.is_blank or other.is_blank:
            return other if self.is_blank else self
        sizes = _common(self.sizes, other.sizes)
        return Facts(sizes, _common(self.numbers, other.numbers) if sizes == self.sizes == other.sizes else None)


def _common(a: tuple[Number, ...] | None, b: tuple[Number, ...] | None) -> tuple[Number, ...] | None:
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def facts_of_outputs(node: Node) -> list[Facts]:
    """Takes an op that has a rule here."""
    if node.type == "TensorListFromTensor":
        return [Facts(node.inputs[0].sizes and node.inputs[0].sizes[1:])]
    found = Facts(is_blank=True)
    for place in _INPUTS[node.type][0] if node.type in _INPUTS else range(len(node.inputs)):
        found |= Facts.of(node.inputs[place])
    if node.type == "TensorListStack":
        return [Facts(None if found.sizes is None else (None, *found.sizes))]
    found = found if node.type in _KEEPING_NUMBERS else Facts(found.sizes, None, found.is_blank)
    return [found] * len(node.outputs)
