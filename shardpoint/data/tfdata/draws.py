"""Rewriting the function of a tf.data stage, so that its random numbers follow from a key that comes with each element.

TensorFlow's random ops, and Keras's random layers, draw from a stream that the elements share. In a parallel map they
take their turns in any order, and with a global seed the stream starts again in each pass. So the stage's input is
zipped with a dataset of keys, which is new in each pass, and every draw becomes a stateless one by the element's key
and a salt.

An op that the program gave a seed stays as it is, unless the stage is parallel, since a split may rely on its numbers.
Other draws that have one seed get one salt. That is how an image and its mask are flipped alike.
"""

import collections
import hashlib
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from shardpoint.adapters import dataset_ops, graphs
from shardpoint.adapters.dataset_ops import Arguments, Traced

Make = Callable[..., tf.Tensor]  # makes a stage from its arguments

_raw = tf.raw_ops
_KERAS_SEEDS = "seed_generator_state"
_SEEDED_STAGES = ("ShuffleDatasetV3", "RandomDataset", "RandomDatasetV2")


def _shuffled(value: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    if value.shape.rank == 0:
        return value
    return tf.gather(value, tf.argsort(tf.random.stateless_uniform(tf.shape(value)[:1], seed, dtype=tf.float64)))


def _samples_of(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


# By the type of a random op: what draws the same from a seed, given the op's other arguments.
_STATELESS: dict[str, Callable[..., object]] = {
    "RandomUniform": _raw.StatelessRandomUniform,
    "RandomUniformInt": _raw.StatelessRandomUniformInt,
    "RandomStandardNormal": _raw.StatelessRandomNormal,
    "TruncatedNormal": _raw.StatelessTruncatedNormal,
    "Multinomial": _raw.StatelessMultinomial,
    "SampleDistortedBoundingBoxV2": _raw.StatelessSampleDistortedBoundingBox,
    "RandomShuffle": _shuffled,
    "RandomGamma": lambda shape, alpha, seed: _raw.StatelessRandomGammaV2(
        shape=_samples_of(shape, alpha), seed=seed, alpha=alpha
    ),
    "RandomPoissonV2": lambda shape, rate, dtype, seed: _raw.StatelessRandomPoisson(
        shape=_samples_of(shape, rate), seed=seed, lam=rate, dtype=dtype
    ),
}


class Salts(NamedTuple):
    """Holds what makes the draws of one stage differ from those of others."""

    seed: int  # of the keys
    stage: tuple[int, ...]  # for draws without a seed
    generators: tuple[
        tuple[int, ...] | None, ...
    ]  # for each captured input that is a generator: its identity, then its salt


def _takes_seeds(op: tf.Operation) -> bool:
    return op.type in _SEEDED_STAGES or "seed2" in op.node_def.attr


def _all_ops(graph: tf.Graph) -> list[tf.Operation]:
    own = graph.get_operations()
    return [*own, *(one for op in own for inner in graphs.all_functions_of(op) for one in _all_ops(inner))]


def generators_of(function: Traced) -> list[tf.Variable | None]:
    """Gives, for each input that a function has captured, the state of a random generator if it is that."""
    skips = any(op.type == "RngReadAndSkip" for op in _all_ops(function.graph))
    found = {
        id(one.handle): one
        for one in graphs.replicas_used(function)
        if _KERAS_SEEDS in one.name or (skips and one.dtype == tf.int64 and one.shape.rank == 1)
    }
    return [found.get(id(handle)) for handle in function.captured_inputs]


def _function_name(arguments: Arguments) -> str | None:
    """Names the function of a stage that calls one on each element. Other stages can take no keys."""
    return next((name for name in ("f", "predicate") if name in arguments and "other_arguments" in arguments), None)


def drawing_function(arguments: Arguments) -> Traced | None:
    """Gives the function of a stage, if that needs keys."""
    function = arguments.get(_function_name(arguments) or "")
    if not isinstance(function, tf.types.experimental.ConcreteFunction):
        return None
    return function if needs_keys(function) else None


def needs_keys(function: Traced) -> bool:
    return any(one is not None for one in generators_of(function)) or any(map(_takes_seeds, _all_ops(function.graph)))


def keyed_stage(make: Make, arguments: Arguments, salts: Salts) -> tf.Tensor:
    rewriter = _Rewriter(salts.stage)
    captured = arguments["other_arguments"]
    rewriter.generators = {id(handle): salt for handle, salt in zip(captured, salts.generators, strict=True) if salt}
    return rewriter.stage(make, arguments, arguments[_function_name(arguments) or ""].graph, (salts.seed, 1))


def keyed_function(function: Traced) -> Traced:
    """Gives a copy that draws as a parallel stage does. It takes a key, the flat arguments and the captured inputs."""
    rewriter, captured, states = _Rewriter((), is_parallel=True), function.captured_inputs, dict[bytes, int]()
    for place, (handle, generator) in enumerate(zip(captured, generators_of(function), strict=True)):
        if generator is not None:
            rewriter.generators[id(handle)] = place, states.setdefault(generator.numpy().tobytes(), len(states))
    arguments = function.graph.inputs[: len(function.graph.inputs) - len(captured)]
    return rewriter.function(function.graph, [*arguments, *captured], 0)


def key_of(*numbers: int) -> tf.Tensor:
    return _salted(tf.zeros(2, tf.int64), *map(int, numbers))


def _salted(key: tf.Tensor, *salt: object) -> tf.Tensor:
    words = struct.unpack("<2q", hashlib.shake_128(repr(salt).encode()).digest(16))
    return tf.bitwise.bitwise_xor(key, tf.constant(words, tf.int64))


def _numbers(seed: tf.Tensor, count: int) -> tf.Tensor:
    return _raw.StatelessRandomUniformFullInt(shape=[count], seed=seed, dtype=tf.int64)


def _specs(tensors: Sequence[tf.Tensor]) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in tensors]


def _kinds(specs: Sequence[tf.TensorSpec]) -> Arguments:
    return {"output_types": [one.dtype for one in specs], "output_shapes": [one.shape for one in specs]}


_KEY = tf.TensorSpec([2], tf.int64)


class _Rewriter:
    """Copies functions op by op. Their Python code is not run again, as its closures may have changed since."""

    def __init__(self, salt: tuple[int, ...], is_parallel: bool = False) -> None:
        self.generators: dict[int, tuple[int, ...]] = {}  # by the id of a handle
        self._salt, self._count = salt, itertools.count()
        self._is_parallel = is_parallel
        self._advances = collections.Counter[tuple[int, ...]]()  # of each generator, so far
        self._handles: list[tf.Tensor] = []  # so that no id is used again

    def stage(self, make: Make, arguments: Arguments, graph: tf.Graph, seeds: Sequence[object]) -> tf.Tensor:
        name, captured = _function_name(arguments) or "", arguments["other_arguments"]
        self._is_parallel |= "num_parallel_calls" in arguments
        end = len(graph.inputs) - len(captured)
        element = _specs(graph.inputs[len(arguments.get("initial_state", ())) : end])
        keys, with_key = dataset_ops.random_pairs(*seeds), _kinds([*element, _KEY])
        zipped = _raw.ZipDataset(input_datasets=[arguments["input_dataset"], keys], **with_key)
        keyed = {"input_dataset": zipped, name: self.function(graph, [*graph.inputs[:end], *captured], end)}
        if name == "f":
            return make(**arguments | keyed)
        without_key = dataset_ops.traced(lambda *parts: parts[:-1], [*element, _KEY])
        chosen = make(**arguments | keyed | with_key)
        return _raw.MapDataset(input_dataset=chosen, other_arguments=[], f=without_key, **_kinds(element))

    def function(self, graph: tf.Graph, given: Sequence[tf.Tensor], place: int, is_loop_body: bool = False) -> Traced:
        """Gives a copy that takes the key at this place among its inputs. `given` is what it will be called with."""

        def copied(*all_inputs: tf.Tensor) -> list[tf.Tensor]:
            inputs = list(all_inputs)
            key = inputs.pop(place)
            pairs = zip(inputs, given, strict=True)
            self.generators |= {id(new): self.generators[id(old)] for new, old in pairs if id(old) in self.generators}
            self._handles += inputs
            outputs = self._copy(graph, inputs, key)
            return [*outputs, _numbers(_salted(key, "next"), 2)] if is_loop_body else outputs

        specs = _specs(graph.inputs)
        return dataset_ops.traced(copied, [*specs[:place], _KEY, *specs[place:]])

    def _copy(self, graph: tf.Graph, inputs: Sequence[tf.Tensor], key: tf.Tensor) -> list[tf.Tensor]:
        made = {old.op.name: [new] for old, new in zip(graph.inputs, inputs, strict=True)}
        ops = [op for op in graph.get_operations() if op.name not in made]
        given = dataset_ops.given_seeds(graph, list(filter(_takes_seeds, ops)))
        awaited: dict[str, list[tf.Operation]] = {first.name: [] for op in ops for first in op.control_inputs}
        new = tf.compat.v1.get_default_graph()
        for op in ops:
            own = [made[one.op.name][one.value_index] for one in op.inputs]
            count = new.num_operations()
            with tf.control_dependencies([one for first in op.control_inputs for one in awaited[first.name]]):
                made[op.name] = tf.nest.flatten(self._op(op, own, key, given.get(op.name)))
            if op.name in awaited:
                awaited[op.name] = new.get_operations()[count:]
        return [made[one.op.name][one.value_index] for one in graph.outputs]

    def _op(self, op: tf.Operation, inputs: list[tf.Tensor], key: tf.Tensor, given: int | None) -> object:
        if _takes_seeds(op):
            return self._draw(op, inputs, key, given)
        has_generator = any(id(one) in self.generators for one in inputs)
        functions = graphs.all_functions_of(op)
        if functions and (has_generator or any(_takes_seeds(one) for inner in functions for one in _all_ops(inner))):
            return self._calling(op, inputs, functions, key)
        if has_generator and op.type in ("ReadVariableOp", "AssignVariableOp", "RngReadAndSkip"):
            return self._from_generator(op, self.generators[id(inputs[0])], key)
        outputs = graphs.copy(op, inputs, {})
        if has_generator and op.type == "Identity":
            self.generators[id(outputs[0])] = self.generators[id(inputs[0])]
        return outputs

    def _draw(self, op: tf.Operation, inputs: list[tf.Tensor], key: tf.Tensor, given: int | None) -> object:
        arguments, is_stage = dataset_ops.arguments_of(op, inputs), op.type in _SEEDED_STAGES
        if given is not None and (is_stage or not self._is_parallel or op.type not in _STATELESS):
            return graphs.copy(op, inputs, {})
        if not (is_stage or op.type in _STATELESS):  # seeds of 0 ask for the system's randomness
            return getattr(_raw, op.type)(**arguments | {"seed": 0, "seed2": 0})
        seed = _salted(key, given) if given is not None else _salted(key, self._salt, next(self._count))
        if is_stage:
            return getattr(_raw, op.type)(**arguments | {"seed": seed[0], "seed2": seed[1]})
        del arguments["seed2"]
        return _STATELESS[op.type](**arguments | {"seed": seed})

    def _from_generator(self, op: tf.Operation, generator: tuple[int, ...], key: tf.Tensor) -> object:
        """Each state that the function would have read becomes one that follows from the key."""
        count = self._advances[generator]
        self._advances[generator] += op.type != "ReadVariableOp"
        if op.type == "AssignVariableOp":
            return []
        (state,) = op.outputs
        numbers = _numbers(_salted(key, generator[1:], count), state.shape[0])
        return numbers if op.type == "RngReadAndSkip" else tf.cast(numbers % (1 << 30), state.dtype)

    def _calling(self, op: tf.Operation, inputs: list[tf.Tensor], functions: list[tf.Graph], key: tf.Tensor) -> object:
        kind, names = op.type.removeprefix("Stateless"), graphs.function_names(op)
        if op.type.endswith("PartitionedCall") or not names:
            return self._copy(functions[0], inputs, key)
        arguments = dataset_ops.arguments_of(op, inputs)
        if _function_name(arguments):
            return self.stage(getattr(_raw, op.type), arguments, functions[0], (key[0], key[1]))
        if kind not in ("If", "Case", "While"):
            return graphs.copy(op, inputs, {})
        given, pairs = arguments["input"], zip(functions, names, strict=True)
        copies = [self.function(graph, given, len(given), is_loop_body=name == "body") for graph, name in pairs]
        named = {"branches": copies} if kind == "Case" else dict(zip(names, copies, strict=True))
        if kind == "While" and arguments["output_shapes"]:
            arguments["output_shapes"] = [*arguments["output_shapes"], key.shape]
        has_state = any(dataset_ops.has_state(one.type) for copy in copies for one in _all_ops(copy.graph))
        return getattr(_raw, kind if has_state else f"Stateless{kind}")(**arguments | named | {"input": [*given, key]})
