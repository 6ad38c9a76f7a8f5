"""Adds an op to a real tensorrt.INetworkDefinition, in torch2trt's way: through `_trt`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from opgraft import _core
from opgraft._core import Error
from opgraft.base.op import Op
from opgraft.pytorch.arrays import to_numpy
from opgraft.runtimes.fields import CHAR, FIELD_TYPES, make_field
from opgraft.runtimes.trt.package import TensorRTPackage, load_package

_ARRAY_TYPES = {CHAR: "int8", **{number: name for name, number in FIELD_TYPES.items()}}


def add_layer(
    network: Any,
    op: Op,
    attributes: Mapping[str, Any],
    inputs: Sequence[Any],
    outputs: Sequence[Any],
) -> Any:
    flavour = load_package("tensorrt")
    if not flavour or not isinstance(network, flavour.trt.INetworkDefinition):
        raise Error(
            f"{op.name}: network must be a converter's ctx.network or a network of the full "
            f"TensorRT, got {type(network).__module__}.{type(network).__name__}"
        )
    if "cuda" not in op.schema.devices:
        raise Error(f"{op.name} was built for the CPU only: it needs nvcc, and a PyTorch with CUDA")
    sources = [x._trt if hasattr(x, "_trt") else _constant(network, x) for x in inputs]
    layer = flavour.api.add_plugin(network, sources, create_plugin(flavour, op, attributes))
    if layer is None:
        raise Error(f"{op.name}: TensorRT refuses the layer; its logger has the cause")
    for index, output in enumerate(outputs):
        output._trt = layer.get_output(index)
    return layer


def create_plugin(flavour: TensorRTPackage, op: Op, attributes: Mapping[str, Any]) -> Any:
    trt = flavour.trt
    flavour.api.load_library(trt, str(op.library_path))  # It fails if it has the library already.
    values = _core.Node(op.schema, dict(attributes)).portable_values
    made = [make_field(name, value) for name, value in values.items()]
    # A PluginField does not own its name or its array, so they are kept alive until the plugin
    # exists.
    held = [(each.name, np.frombuffer(each.data, _ARRAY_TYPES[each.type])) for each in made]
    fields = [
        trt.PluginField(name, array, trt.PluginFieldType(each.type))
        for each, (name, array) in zip(made, held, strict=True)
    ]
    plugin = flavour.api.create_plugin(op.name, trt.PluginFieldCollection(fields))
    if plugin is None:
        raise Error(f"{op.name}: {flavour} cannot make the plugin; its logger has the cause")
    return plugin


def _constant(network: Any, value: torch.Tensor) -> Any:
    layer = network.add_constant(tuple(value.shape), to_numpy(value.contiguous()))
    return layer.get_output(0)
