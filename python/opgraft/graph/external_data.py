"""The files that hold a model's weights: which may be read, and which may be replaced."""

import itertools
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from opgraft._core import Error
from opgraft.base.input_guard import check_input


class _LinkedTensor(ir.ExternalTensor):
    """A tensor whose file is a link. onnx-ir reads none that has a `base_dir`, so this has none."""

    def __init__(self, tensor: ir.ExternalTensor, file: Path) -> None:
        super().__init__(
            tensor.location,
            tensor.offset,
            tensor.length,
            tensor.dtype,
            shape=tensor.shape,
            name=tensor.name,
            doc_string=tensor.doc_string,
            metadata_props=tensor.metadata_props,
        )
        self._file = file

    @property
    def path(self) -> str:
        return str(self._file)


def checked_tensor(model_path: Path, tensor: ir.ExternalTensor) -> ir.ExternalTensor:
    """Returns a tensor that can be read, and raises if its file is misplaced, missing or short."""
    location = Path(tensor.location)
    file = model_path.parent / location
    real = Path(os.path.realpath(file))
    # Both folders are allowed, since Hugging Face's cache symlinks each file to a folder of blobs.
    folders = (model_path.parent.resolve(), model_path.resolve().parent)
    if not any(map(real.is_relative_to, folders)):
        raise Error(f"{model_path} keeps external data outside its folder, in {location}")
    if not file.is_file():
        raise Error(f"{model_path} needs its external data, {file}, which is missing")
    check_input(file, f"the external data of {model_path}")
    offset, status = tensor.offset or 0, file.stat()
    if offset < 0 or (tensor.length or tensor.nbytes) < tensor.nbytes:
        raise Error(f"{model_path} gives a wrong offset or length for the tensor {tensor.name!r}")
    if status.st_size < offset + tensor.nbytes:
        raise Error(f"{file}, the external data of {model_path}, is truncated")
    if status.st_nlink > 1 or not real.is_relative_to(folders[0]):
        return _LinkedTensor(tensor, real)
    tensor.base_dir = folders[0]
    return tensor


def is_stored_in(tensor: ir.ExternalTensor, file: Path) -> bool:
    return os.path.realpath(tensor.path) == str(file)


def free_data_file(model_file: Path, owned: Sequence[Path] = ()) -> Path:
    """Returns the first of <model>.data, <model>.1.data, ... that is unused or among `owned`."""
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(1)))
    files = (model_file.with_name(model_file.name + suffix) for suffix in suffixes)
    return next(file for file in files if file in owned or not os.path.lexists(file))


def owned_data_files(model_file: Path) -> list[Path]:
    """Returns the data files that are replaced together with an existing model.

    Those are named after it, and are used by it and by nothing else in its folder. A copy or a
    renamed model goes on using the data file of the original.
    """
    if not model_file.is_file() or not os.access(model_file.parent, os.R_OK):
        return []
    pattern = re.escape(model_file.name) + r"(\.\d+)?\.data"
    names = os.listdir(model_file.parent)
    paths = map(model_file.with_name, names)
    others = [path for path in paths if os.path.realpath(path) != str(model_file)]
    return [
        file
        for file in (model_file.with_name(x) for x in sorted(names) if re.fullmatch(pattern, x))
        if file.is_file()
        and not file.is_symlink()
        and file.stat().st_nlink == 1
        and os.access(file, os.W_OK)
        and _may_use(model_file, file)
        and not any(_may_use(other, file) for other in others if other != file)
    ]


def _may_use(other: Path, data: Path) -> bool:
    """Whether `other` is a link to `data`, or an ONNX file that names it.

    It searches the bytes, since parsing every model in a folder would take far longer.
    """
    if os.path.realpath(other) == str(data):
        return True
    if not os.path.isfile(other):
        return False
    entry = onnx.StringStringEntryProto(key="location", value=data.name).SerializeToString()
    try:
        with other.open("rb") as file:
            if file.read(1) != b"\x08":  # The tag of ir_version, a model's first field.
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
                return any(contents.find(x) >= 0 for x in (entry, f"./{data.name}".encode()))
    except OSError:
        return False
