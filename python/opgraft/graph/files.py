"""Reads and writes ONNX files. Weights in external data stay on disk."""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from opgraft._core import Error
from opgraft.base.outputs import draft_folder, output_file, publish
from opgraft.base.paths import StrPath, atomic_write, existing_file
from opgraft.graph import round_trip
from opgraft.graph.external_data import (
    checked_tensor,
    free_data_file,
    is_stored_in,
    owned_data_files,
)
from opgraft.graph.nodes import all_nodes
from opgraft.graph.plugin_domain import restore_domains
from opgraft.graph.stale_shapes import forget_stale_shapes
from opgraft.graph.well_formed import require_well_formed

_MAX_INLINE_BYTES = 1536 << 20  # Protobuf stops at 2 GiB.
_Check = Callable[[Path], None]


def load_model(path: StrPath) -> ir.Model:
    path = existing_file(path)
    proto = _read_proto(path)
    try:
        require_well_formed(proto)
    except Error as error:
        raise Error(f"{path} is not a valid model: {error}") from error
    try:
        model = round_trip.from_proto(proto)
    except (UnicodeDecodeError, ir.serde.SerdeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise Error(f"cannot read {path}: {str(cause).partition('. ')[0]}") from error
    for value in _initializers(model):
        if isinstance(value.const_value, ir.ExternalTensor):
            value.const_value = checked_tensor(path, value.const_value)
    # Only initializers can be written to external data again.
    for node in all_nodes(model):
        for name, attribute in list(node.attributes.items()):
            if isinstance(attribute.value, ir.ExternalTensor):
                tensor = checked_tensor(path, attribute.value)
                [loaded] = ir.external_data.convert_tensors_from_external([tensor])
                node.attributes[name] = ir.AttrTensor(name, loaded)
    restore_domains(model)
    forget_stale_shapes(model)
    return model


def _read_proto(path: Path) -> onnx.ModelProto:
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if proto.ir_version and proto.opset_import and proto.HasField("graph"):
            if not proto.graph.output:
                raise Error(f"{path} has no outputs")
            return proto
        if proto.ir_version in (1, 2) and proto.graph.output:
            raise Error(f"{path} states no opset: convert it with onnx.version_converter")
    raise Error(f"{path} {_why_unreadable(path)}")


def _why_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        return "is empty"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer: fetch the model with git lfs pull"
    if start[4:8] == b"ORTM":
        return "is in ONNX Runtime's own format: give the ONNX file that it was made from"
    if start.startswith(b"PK"):
        return "is a zip archive, such as a PyTorch checkpoint, and not an ONNX file"
    if start.startswith(b"\x08"):  # The tag of ir_version, a model's first field.
        return "is truncated or damaged"
    return "is not a binary ONNX file"


def _initializers(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    attributes = (each for node in all_nodes(model) for each in node.attributes.values())
    tensors = (*(x.const_value for x in _initializers(model)), *(x.value for x in attributes))
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def is_too_large(model: ir.Model) -> bool:
    """Whether the inline weights are too large for one protobuf message."""
    tensors = (value.const_value for value in _initializers(model))
    inline = (x for x in tensors if x is not None and not isinstance(x, ir.ExternalTensor))
    return sum(tensor.nbytes for tensor in inline) > _MAX_INLINE_BYTES


def save_model(model: ir.Model, path: StrPath, *, check: _Check | None = None) -> None:
    """Large weights, and those that were external, go to <path>.data.

    If that file is not the old output's alone, they go to <path>.1.data, and so on. At every moment
    `path` is the old model or the new one, with its weights. `check` is given the complete draft,
    and may raise to keep it from replacing anything.
    """
    path = Path(path)
    target, external = output_file(path), _external_tensors(model)
    if not external and not is_too_large(model):
        with atomic_write(path) as draft:
            _write_draft(model, draft, None, check)
        return
    if target is None:
        raise Error(f"{path} is a pipe or a device, and this model needs a second file for weights")
    if target.parent != path.parent.resolve():
        raise Error(
            f"{path} is a link into another folder, so the model would not find its weights "
            f"through it: write to {target}, or to another name"
        )
    if any(is_stored_in(tensor, target) for tensor in external):
        raise Error(f"writing {path} would overwrite the model's own external data")
    with _locked(target.parent):
        _replace_with_data(model, target, check)


def _replace_with_data(model: ir.Model, target: Path, check: _Check | None) -> None:
    """Two files cannot be renamed at once, so weights are always written under an unused name.

    Renaming the model then switches to them. If the old weights had the usual name, a second round
    moves the new ones there. That round copies them, since onnx refuses weights that are linked.
    """
    owned = owned_data_files(target)
    for tensor in _external_tensors(model):
        # A model in a folder above reaches the file by a longer location.
        if Path(tensor.location).parent.name:
            owned = [file for file in owned if not is_stored_in(tensor, file)]
    usual, unused = free_data_file(target, owned), free_data_file(target)
    _publish_with_data(model, target, unused, owned[0] if owned else target, check)

    stale = [x for x in _external_tensors(model) if any(is_stored_in(x, file) for file in owned)]
    for tensor in stale:
        tensor.invalidate()
    # The output is complete by now, even if a full disk stops the rest.
    with contextlib.suppress(OSError):
        for file in owned:
            file.unlink()
        if usual != unused and unused.exists():
            _publish_with_data(load_model(target), target, usual, unused, None)
            unused.unlink()
    if stale:
        _adopt_weights(model, load_model(target))


def _publish_with_data(
    model: ir.Model, target: Path, data: Path, data_like: Path, check: _Check | None
) -> None:
    with draft_folder(target) as folder:
        draft, data_draft = folder / target.name, folder / data.name
        _write_draft(model, draft, data.name, check)
        try:
            if data_draft.exists() and data_draft.stat().st_size:  # Small tensors become inline.
                publish(data_draft, data, data_like)
            publish(draft, target)
        finally:
            if draft.exists():  # The model was not renamed, so nothing uses the new weights.
                data.unlink(missing_ok=True)


def _write_draft(model: ir.Model, draft: Path, data_name: str | None, check: _Check | None) -> None:
    with round_trip.written_whole(model, draft):
        ir.save(model, draft, format="protobuf", external_data=data_name)
    try:
        require_well_formed(onnx.load(draft, format="protobuf", load_external_data=False))
    except Error as error:
        raise Error(f"{draft.name} was not written, since it would not load: {error}") from error
    if check:
        check(draft)


def _adopt_weights(model: ir.Model, saved: ir.Model) -> None:
    """Keeps a model usable after its data file has been replaced, by pointing it at the new one."""
    for graph, saved_graph in zip(model.graphs(), saved.graphs(), strict=True):
        for name, value in graph.initializers.items():
            if isinstance(value.const_value, ir.ExternalTensor):
                value.const_value = saved_graph.initializers[name].const_value


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps two processes from choosing the same name for their weights."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some network file systems cannot lock a folder.
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
