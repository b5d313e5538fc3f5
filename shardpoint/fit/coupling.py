"""Finding, in a traced step, a loss that is no mean over the examples. Shares do not add up to such a loss."""

from collections.abc import Collection, Sequence

import tensorflow as tf

_NO_MEANS = {"Sum": "a sum", "L2Loss": "a sum", "Prod": "a product", "Max": "a maximum", "Min": "a minimum"}
_NOT_LINEAR = {"Sqrt", "Rsqrt", "Log", "Log1p", "Exp", "Square", "Pow", "Abs", "Maximum", "Minimum", "Reciprocal"}
_DIVISIONS = {"RealDiv", "DivNoNan"}
_PRODUCTS = {"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum"}
_SHAPES = {"Shape", "Size"}


def _downstream(tensors: Sequence[tf.Tensor], stop_at: Collection[str] = ()) -> set[tf.Operation]:
    found, fresh = set(), {tensor.op for tensor in tensors}
    while fresh:
        found |= fresh
        after = (op for one in fresh for output in one.outputs for op in output.consumers())
        fresh = {op for op in after if op.type not in stop_at} - found
    return found


def coupling(losses: Sequence[tf.Tensor], batch: Sequence[tf.Tensor], exact: Collection[tf.Operation]) -> str | None:
    """Gives what is amiss, in a few words. The ops in `exact` give values that are right on a share."""
    of_values, rows = _downstream(batch, _SHAPES), batch[0].shape[0] if batch[0].shape.rank else None

    def is_count(tensor: tf.Tensor) -> bool:
        constant = tf.get_static_value(tensor)
        if constant is None:
            return tensor.op not in of_values
        return bool(rows and constant.size == 1 and constant > 0 and constant % rows == 0)

    seen, stack = set(), [(loss, True) for loss in losses]
    while stack:
        tensor, is_above_mean = stack.pop()
        op = tensor.op
        if (op, is_above_mean) in seen or op not in of_values or op in exact:
            continue
        seen.add((op, is_above_mean))
        inputs = list(op.inputs)
        if op.type in _PRODUCTS and tensor.shape.rank == 2 and sum(one.op in of_values for one in inputs) == 2:
            if tensor.shape[0] == tensor.shape[1] == rows:
                return "a product of the batch with itself"
        elif is_above_mean and op.type in _NOT_LINEAR:
            return f"the {op.type} of a mean over the batch"
        elif is_above_mean and op.type in _NO_MEANS and inputs[0].op.type != "Pack" and inputs[0].shape.rank:
            return f"{_NO_MEANS[op.type]} over the batch"
        is_mean = op.type == "Mean" or (op.type in _DIVISIONS and is_count(inputs[1]))
        stack += [(one, is_above_mean and not is_mean) for one in inputs]
    return None
