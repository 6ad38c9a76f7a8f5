"""Reads and writes ONNX files. Weights in external data stay on disk."""

from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from opgraft._core import Error
from opgraft.base.paths import StrPath, atomic_write, existing_file
from opgraft.graph import round_trip
from opgraft.graph.nodes import all_nodes

_MAX_INLINE_BYTES = 1536 << 20  # Protobuf stops at 2 GiB.


def load_model(path: StrPath) -> ir.Model:
    path = existing_file(path)
    try:
        model = round_trip.from_proto(onnx.load(path, format="protobuf", load_external_data=False))
        ir.external_data.set_base_dir(model.graph, path.parent)
    except (DecodeError, UnicodeDecodeError, ir.serde.SerdeError) as error:
        raise Error(f"{path} is truncated or is no ONNX file") from error
    if not model.ir_version or not model.opset_imports or not model.graph.outputs:
        raise Error(f"{path} is empty, truncated or no ONNX file")
    for tensor in _external_tensors(model):
        _check_external(path, tensor)
    # Only initializers can be written to external data again.
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(tensor := attribute.value, ir.ExternalTensor):
                tensor.base_dir = path.parent
                [loaded] = ir.external_data.convert_tensors_from_external([tensor])
                node.attributes[name] = ir.AttrTensor(name, loaded)
    return model


def _initializers(model: ir.Model) -> list[ir.TensorProtocol]:
    values = (value for graph in model.graphs() for value in graph.initializers.values())
    return [value.const_value for value in values if value.const_value is not None]


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    attributes = (each for node in all_nodes(model) for each in node.attributes.values())
    tensors = (*_initializers(model), *(each.value for each in attributes))
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def _check_external(model_path: Path, tensor: ir.ExternalTensor) -> None:
    location = Path(tensor.location)
    file = model_path.parent / location
    # Both folders are allowed, since Hugging Face's cache symlinks each file to a folder of blobs.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(map(file.resolve().is_relative_to, folders)):
        raise Error(f"{model_path} keeps external data outside its folder, in {location}")
    if not file.is_file():
        raise Error(f"{model_path} needs its external data, {file}, which is missing")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise Error(f"{file}, the external data of {model_path}, is truncated")


def is_too_large(model: ir.Model) -> bool:
    """Whether the inline weights are too large for one protobuf message."""
    inline = (x for x in _initializers(model) if not isinstance(x, ir.ExternalTensor))
    return sum(tensor.nbytes for tensor in inline) > _MAX_INLINE_BYTES


def save_model(model: ir.Model, path: StrPath) -> None:
    """Large weights, and those that were external, go to <path>.data."""
    is_large = is_too_large(model)
    with atomic_write(path) as draft, round_trip.written_whole(model, draft):
        external = f"{draft.name}.data" if is_large or _external_tensors(model) else None
        ir.save(model, draft, format="protobuf", external_data=external)
