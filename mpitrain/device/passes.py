"""A function and its gradient as two XLA programs, of which the first hands the second only activations.

A tape around a compiled function also gives two programs, but it passes on every tensor that the gradient's
graph mentions. XLA then writes an activation once for each shape that it is seen in, and a GPU must copy
each axis and padding to the host in every step, because the compiler needs their values.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow import Tensor


class Programs(NamedTuple):
    forward: Any
    """(x, *inputs) → [y, *kept]"""
    backward: Any
    """(dy, x, *kept) → dx"""


def _origin(tensor: Tensor) -> Tensor:
    """The earliest tensor of which this one is only another shape."""
    while True:
        op = tensor.op
        if op.type in ("Identity", "IdentityN", "StopGradient", "Reshape", "ExpandDims", "Squeeze") or (
            op.type == "StridedSlice"
            and op.inputs[0].shape.num_elements() == tensor.shape.num_elements()
            and (tf.get_static_value(op.inputs[3]) == 1).all()
        ):
            tensor = op.inputs[tensor.value_index]
        else:
            return tensor


def _trace_back(
    results: Sequence[Tensor], is_given: Callable[[Tensor], bool]
) -> tuple[set[str], list[Tensor]]:
    """The names of the ops that compute `results`, and the given tensors that they start from."""
    ops, starts, pending = set(), {}, list(results)
    while pending:
        tensor = pending.pop()
        if is_given(tensor) or tensor.op.type == "Placeholder":
            starts[tensor.name] = tensor
        elif tensor.op.name not in ops:
            ops.add(tensor.op.name)
            pending.extend(tensor.op.inputs)
    return ops, list(starts.values())


def _compiled(
    arguments: Sequence[Tensor], results: Sequence[Tensor], views: Sequence[Tensor], single: bool
) -> Any:
    """The part of a graph from `arguments` to `results`. `views` are other shapes of arguments."""
    graph, given = results[0].graph, {tensor.name for tensor in (*arguments, *views)}
    ops, starts = _trace_back(results, lambda tensor: tensor.name in given)
    whole = graph.as_graph_def()
    part = tf.compat.v1.GraphDef(library=whole.library, versions=whole.versions)
    part.node.extend(node for node in whole.node if node.name in ops)
    for node in part.node:
        # Neither pass changes a variable, so the data alone gives the order.
        node.input[:] = [name for name in node.input if not name.startswith("^")]
        node.attr.pop("_class", None)  # It may ask for a place beside an op of the other pass.

    def run(*args: Tensor) -> Any:
        values = {inner.name: outer for outer, inner in graph.captures}
        values |= {tensor.name: arg for tensor, arg in zip(arguments, args, strict=True)}
        inputs = {
            x.name: tf.identity(values[x.name])
            if x.name in values
            else tf.reshape(values[_origin(x).name], x.shape)
            for x in starts
        }
        outputs = tf.import_graph_def(part, inputs, [tensor.name for tensor in results])
        for output, tensor in zip(outputs, results, strict=True):
            output.set_shape(tensor.shape)
        return outputs[0] if single else outputs

    signature = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in arguments]
    return tf.function(run, signature, autograph=False, jit_compile=True)


def compile_passes(function: Callable[..., Tensor], specs: Sequence[tf.TensorSpec]) -> Programs:
    """For y = function(x, *inputs), at the static shapes in `specs`."""
    programs = []

    def trace(x: Tensor, *inputs: Tensor) -> None:
        y = tf.identity(function(x, *inputs))
        # What follows from constants and x alone is no activation: the backward pass computes it again.
        varying = {tensor.op for tensor in inputs}
        for op in x.graph.get_operations():
            if any(tensor.op in varying for tensor in op.inputs):
                varying.add(op)
        dy = tf.negative(y)  # A stand-in. Gradient functions could fold a constant away.
        dx = tf.identity(tf.gradients(y, x, dy, unconnected_gradients="zero")[0])
        _, starts = _trace_back([dx], lambda tensor: tensor.op in varying or tensor.op is dy.op)
        views = [tensor for tensor in starts if tensor.op in varying]
        kept = list({origin.name: origin for origin in map(_origin, views)}.values())
        programs.append(_compiled([x, *inputs], [y, *map(tf.identity, kept)], [], single=False))
        programs.append(_compiled([dy, x, *kept], [dx], views, single=True))

    tf.function(trace, autograph=False).get_concrete_function(*specs)
    return Programs(*programs)
