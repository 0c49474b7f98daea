"""Records what a PyTorch module computes, with `torch.export`, as a `Graph` of operations that have a JAX form."""

import contextlib
import functools
import io
import logging
import math
import operator
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
import torch
import torch._functorch.config
from torch._decomp import get_decompositions
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from exgrad_jax.models.pytorch.graph import OPERATIONS, RANDOM, Graph, Node, Value

TENSORS_ALONE = (
    "A forward method must compute with tensors alone: no NumPy, no .item(), and no `if` on a tensor's value."
)
_EXAMPLE_BATCH = 3
# PyTorch would break these into parts that are slower, or whose gradient is not finite everywhere.
_KEPT_WHOLE = {
    *"detach linear matmul scaled_dot_product_attention linalg_vector_norm roll unfold".split(),  # noqa: SIM905
    *("silu", "mish", "softplus", "log_sigmoid", "elu", "gelu", "leaky_relu", "hardtanh"),
    *(f"{kind}_pool{count}d" for kind in ("max", "avg", "adaptive_avg") for count in (1, 2, 3)),
}
_RESIZES = {f"upsample_{kind}2d" for kind in ("nearest", "bilinear", "bicubic")}
_RESIZES |= {"_upsample_nearest_exact2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}
# These say how a result is stored. Its dtype is read from the graph.
_STORAGE = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit", "generator"}
_ON_SIZES: dict[Any, Any] = {torch.sym_int: int, torch.sym_float: float, torch.sym_max: max, torch.sym_min: min}


def capture(module: torch.nn.Module, image_shape: tuple[int, ...], names: Mapping[str, str]) -> Graph:
    """The graph of the mode that `module` is in. `names` gives the state's name for each of its own."""
    _refuse_cumulative_averages(module)
    program = _export(module, image_shape)
    signature, by_name = program.graph_signature, {node.name: node for node in program.graph.nodes}
    (images,), (logits,) = signature.user_inputs, signature.user_outputs
    changed = (spec for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT)
    updates = {names[spec.target]: spec.arg.name for spec in changed if spec.target in names}

    needed = _needed_for(program, {logits, *updates.values()})
    calls = [node for node in program.graph.nodes if node.name in needed and node.op == "call_function"]
    stored = [spec for spec in signature.input_specs if spec.kind != InputKind.USER_INPUT and spec.arg.name in needed]
    return Graph(
        nodes=[_translated(node, type(module).__name__, module.training) for node in calls],
        images=images,
        state={spec.arg.name: names[spec.target] for spec in stored if spec.target in names},
        constants={
            spec.arg.name: as_array(program.constants[spec.target]) for spec in stored if spec.target not in names
        },
        logits=logits,
        updates=updates,
        branched_on=_branched_on(program, names, type(module).__name__),
        batch_sizes=_batch_sizes(program, by_name[images].meta["val"].shape[0]),
    )


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """A copy, in the widest dtype of its kind that JAX uses."""
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _refuse_cumulative_averages(module: torch.nn.Module) -> None:
    """Such a layer reads its count of batches as a Python number, which export's own error would not explain."""
    for path, layer in module.named_modules():
        is_averaging = isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.track_running_stats
        if is_averaging and layer.training and layer.momentum is None:
            raise ValueError(
                f"The layer {path} ({type(layer).__name__}) has momentum=None, which cannot be trained here. Give it a "
                "number, such as PyTorch's default of 0.1."
            )


def _needed_for(program: Any, results: set[str]) -> set[str]:
    needed = set(results)
    for node in reversed(program.graph.nodes):
        if node.name in needed:
            needed.update(source.name for source in node.all_input_nodes)
    return needed


def _branched_on(program: Any, names: Mapping[str, str], model: str) -> set[str]:
    """The state that has become Python numbers, as in an `if`. The graph holds only for the values that it has now."""
    found, signature = set(), program.graph_signature
    draws = {
        node.name
        for node in program.graph.nodes
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    }
    for node in program.graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default):
        sources = _needed_for(program, {node.name})
        if sources & {*signature.user_inputs, *draws}:
            raise ValueError(f"A value that changes is read from a tensor in {_layer(node, model)}. {TENSORS_ALONE}")
        found |= {
            names[spec.target] for spec in signature.input_specs if spec.arg.name in sources and spec.target in names
        }
    return found


def _layer(node: Any, model: str) -> str:
    path, kind = list(node.meta.get("nn_module_stack", {}).values() or [("", model)])[-1]
    return f"the layer {path} ({kind.rpartition('.')[2]})" if path else f"the forward method of {model}"


def _export(module: torch.nn.Module, image_shape: tuple[int, ...]) -> Any:
    height, width, channels = image_shape
    example, table = torch.zeros(_EXAMPLE_BATCH, channels, height, width), torch.export.default_decompositions()
    for operation in list(table.keys()):
        if operation.overloadpacket.__name__ in _KEPT_WHOLE | _RESIZES:
            del table[operation]
    table.update(get_decompositions([torch.ops.aten.grid_sampler_2d.default]))
    shapes = torch.export.ShapesCollection()
    shapes[example] = {0: torch.export.Dim.AUTO}

    def export() -> Any:
        program = torch.export.export(module, (example,), dynamic_shapes=shapes)
        _detach_where_no_grad(program.graph_module)
        return program.run_decompositions(table)

    try:
        with _quietly(), _normalize_without_a_branch(), contextlib.suppress(GuardOnDataDependentSymNode):
            return export()
        # With real tensors beside its symbolic ones, export gets past an `if` on a value. `_branched_on` then makes
        # sure that the value cannot change. This comes second, because it fixes the batch size of attention layers.
        with _quietly(), torch._functorch.config.patch(fake_tensor_propagate_real_tensors=True):
            return export()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        not_users = Path(torch.__file__).parent, Path(__file__).parent
        own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, not_users))]
        place = f" at {own[-1].filename}, line {own[-1].lineno}" if own else ""
        cause = str(error).strip().partition("\n")[0][:300].rstrip(". ")
        raise ValueError(
            f"torch.export cannot record {type(module).__name__}{place}: {cause}. {TENSORS_ALONE}"
        ) from error


def _normalize_without_a_branch() -> contextlib.AbstractContextManager:
    """torchvision's Normalize asks whether a deviation is zero, which stops export."""

    def normalize(images: torch.Tensor, mean: Any, std: Any, inplace: bool = False) -> torch.Tensor:
        mean, std = (torch.as_tensor(one, dtype=images.dtype) for one in (mean, std))
        mean, std = (one[:, None, None] if one.ndim == 1 else one for one in (mean, std))
        return images.sub_(mean).div_(std) if inplace else (images - mean) / std

    home = sys.modules.get("torchvision.transforms._functional_tensor")
    return mock.patch.object(home, "normalize", normalize) if home else contextlib.nullcontext()


def _detach_where_no_grad(module: Any) -> None:
    """Decomposing forgets `torch.no_grad`, so whatever leaves such a block is detached first."""
    graph = module.graph
    for block in graph.find_nodes(op="call_function", target=torch.ops.higher_order.wrap_with_set_grad_enabled):
        for result in [] if block.args[0] else list(block.users):
            if isinstance(result.meta.get("val"), torch.Tensor):
                users = set(result.users)
                with graph.inserting_after(result):
                    detached = graph.call_function(torch.ops.aten.detach.default, (result,))
                detached.meta = dict(result.meta)
                result.replace_all_uses_with(detached, lambda user, users=users: user in users)
    module.recompile()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """When export fails, it prints the whole graph so far before it raises."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _batch_sizes(program: Any, size: Any) -> tuple[int, float]:
    if isinstance(size, int) or size.node.expr.is_number:
        raise ValueError(
            "The module's graph holds for only one size of batch. Its forward method must not loop over the images, "
            "and must take their number as x.shape[0] or -1."
        )
    bounds = program.range_constraints[size.node.expr]
    # Export always assumes two images or more.
    return 1 if bounds.lower <= 2 else int(bounds.lower), float(bounds.upper)


def _translated(node: Any, model: str, training: bool) -> Node:
    target, result = node.target, node.meta.get("val")
    origin, name = f"The operation {target} in {_layer(node, model)}", ""
    if isinstance(target, torch._ops.OpOverload):
        name, arguments = _name_and_arguments(node)
        if name == "normal" and training:
            # PyTorch gives torch.normal a gradient of zero. That would blind an attack, so only training follows it.
            name = "normal_without_gradient"
        operation = OPERATIONS.get(name) or RANDOM.get(name)
    else:
        arguments, operation = list(node.args), _ON_SIZES.get(target)
        if target is operator.getitem:
            operation = _part
        elif getattr(target, "__module__", None) in (operator.add.__module__, math.__name__):
            operation = target
    if operation is None:
        raise ValueError(f"{origin} has no translation to JAX. docs/pytorch.md lists the layers that have one.")
    arguments = jax.tree.map(_value, _as_lists(arguments))
    dtype = str(result.dtype).removeprefix("torch.") if isinstance(result, torch.Tensor) else None
    return Node(node.name, operation, arguments, dtype, name in RANDOM, origin)


def _name_and_arguments(node: Any) -> tuple[str, list[Any]]:
    """The operation's key in our tables, and all its arguments by position."""
    target = node.target
    arguments = [
        node.args[place] if place < len(node.args) else node.kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(target._schema.arguments)
        if argument.name not in _STORAGE
    ]
    name = target.overloadpacket.__name__ if target.namespace == "aten" else ""
    if name in _RESIZES:
        matrix = functools.partial(_resizing_matrix, target, node.args[0].meta["val"].shape[2:], arguments[1:])
        return "resize", [arguments[0], matrix(0), matrix(1)]
    if name == "scaled_dot_product_attention" and arguments[4]:
        return "attention_with_dropout", arguments
    if name == "view" and not arguments[1:]:  # it would read the same bytes as another dtype
        return "", arguments
    return target.__name__ if target.__name__ in OPERATIONS | RANDOM else name, arguments


def _resizing_matrix(resize: Any, sides: tuple[int, int], settings: list[Any], axis: int) -> np.ndarray:
    """How much each input line gives to each output line, found by resizing images that have a single line lit."""
    lines = torch.eye(sides[axis], dtype=torch.float64)
    rows = [
        resize(line.unsqueeze(1 - axis).expand(1, 1, *sides), *settings)[0, 0].select(1 - axis, 0) for line in lines
    ]
    return torch.stack(rows).numpy()


def _part(results: Any, index: int) -> Any:
    if index >= len(results) or results[index] is None:
        raise NotImplementedError(f"its result number {index + 1} is not computed")
    return results[index]


def _as_lists(value: Any) -> Any:
    """PyTorch's own kinds of list are opaque to JAX's trees."""
    return [_as_lists(item) for item in value] if isinstance(value, list | tuple) else value


def _value(argument: Any) -> Any:
    return Value(argument.name) if isinstance(argument, torch.fx.Node) else argument
