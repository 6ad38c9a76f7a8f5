"""Makes a case of any op that has a reference, which is then its peer."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.bundled.common.case import Case
from opgraft.graph.model_inputs import read_inputs
from opgraft.pytorch.arguments import Arguments
from opgraft.pytorch.arrays import from_numpy
from opgraft.pytorch.dtypes import FROM_TORCH
from opgraft.pytorch.reference import attribute_keywords
from opgraft.tools import input_generation
from opgraft.tools.bench.row import DTYPES
from opgraft.tools.input_generation import Shapes

# The largest tensor of a call whose shapes are not given.
_DEFAULT_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 23}


def own_case(
    op: Op,
    device: str,
    dtype: torch.dtype,
    attributes: Mapping[str, Any],
    shapes: Mapping[str, Sequence[int]],
    files: Sequence[str] = (),
) -> Case:
    """Reads the inputs from `files`, or makes random ones. `shapes` has a size input's values."""
    if op.reference is None:
        raise Error(f"{op.name} has no reference: attach one with @opgraft.reference")
    if device not in op.schema.devices:
        raise Error(f"{op.name} has no kernel for {device}")
    attributes = {**op.example_attributes, **attributes}
    node = _core.Node(op.schema, attributes)
    if (signature := signature_in(op, dtype)) is None:
        names = dict.fromkeys(
            _core.DTYPES[_floats(x)[0]] for x in op.schema.signatures if _floats(x)
        )
        raise Error(f"{op.name} computes in {', '.join(names)}, not in {dtype}")
    arrays = _arrays(op, node, signature, shapes, files, _DEFAULT_ELEMENTS[device])
    tensors = [from_numpy(x) for index, x in enumerate(arrays) if not op.is_size_input(index)]
    sizes = [x.tolist() for index, x in enumerate(arrays) if op.is_size_input(index)]
    omitted = [None] * (len(op.schema.inputs) - len(arrays))
    join, reference = Arguments(op.schema).join, op.reference
    # Made once, so that neither the timing nor Dynamo sees it.
    keywords = attribute_keywords(op, attributes, torch.device(device))
    overwritten = {output.aliased_input for output in op.schema.outputs}

    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, ...]:
        return tuple(x.to(device, copy=True) for x in tensors)

    def ours(*inputs: Tensor) -> Any:
        # The op of a traced function is called as that function is, which this bypasses.
        return Op.__call__(op, *join(inputs, sizes), **attributes)

    def peer(*inputs: Tensor) -> Any:
        # The op's plain form pays for such a copy too.
        own = [x.clone() if index in overwritten else x for index, x in enumerate(inputs)]
        return reference(*join(own, sizes), *omitted, **keywords)

    name = ", ".join("x".join(map(str, x.shape)) or "scalar" for x in tensors)
    # A reference may wait for the GPU or read sizes from data, and then no graph can capture it.
    is_capturable = device == "cuda" and _never_waits(peer, make_inputs(dtype, device, 0))
    return Case(
        name,
        op,
        make_inputs,
        peer,
        peer_name="reference",
        is_capturable=device == "cpu" or _never_waits(ours, make_inputs(dtype, device, 0)),
        peer_is_capturable=is_capturable,
        ours=ours,
    )


def signature_in(op: Op, dtype: torch.dtype) -> Sequence[int] | None:
    """The first signature that computes in `dtype`. One without such floats takes any."""
    signatures = op.schema.signatures
    found = [x for x in signatures if _floats(x)[:1] == [FROM_TORCH[dtype]]]
    return next(iter(found), None if any(map(_floats, signatures)) else signatures[0])


def _floats(signature: Sequence[int]) -> list[int]:
    """The types among those that `opgraft bench --dtype` chooses."""
    return [x for x in signature if x in map(FROM_TORCH.get, DTYPES.values())]


def _arrays(
    op: Op,
    node: _core.Node,
    signature: Sequence[int],
    given: Mapping[str, Sequence[int]],
    files: Sequence[str],
    most_elements: int,
) -> list[np.ndarray]:
    names = [each.name for each in op.schema.inputs]
    if files:
        wanted = {name: ir.DataType(x) for name, x in zip(names, signature, strict=False)}
        return list(read_inputs(files, wanted).values())
    if given:
        if sorted(given) != sorted(names[: len(given)]):
            raise Error(f"{op.name} has the inputs {', '.join(names)}, got {', '.join(given)}")
        shapes = [list(given[name]) for name in names[: len(given)]]
        node.infer([(0, shape) for shape in shapes])
    else:
        shapes = _grown(node, next(input_generation.accepted_shapes(op, node)), most_elements)
    dtypes = [signature[op.argument_index(index)] for index in range(len(shapes))]
    return input_generation.random_inputs(op, dtypes, shapes)


def _grown(node: _core.Node, shapes: Shapes, most_elements: int) -> Shapes:
    """Doubles the free extents in turn, from the last, for as long as the op takes the result."""
    groups = input_generation.free_groups(node, shapes)[::-1]
    for _, group in itertools.product(range(most_elements.bit_length()), groups):
        index, axis = group[0]
        larger = input_generation.with_extent(shapes, group, 2 * shapes[index][axis])
        shapes = larger if input_generation.accepts(node, larger, most_elements) else shapes
    return shapes


def _never_waits(function: Any, inputs: Sequence[Tensor]) -> bool:
    function(*inputs)
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*inputs)
    except RuntimeError:
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True
