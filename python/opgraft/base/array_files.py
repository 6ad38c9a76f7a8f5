"""Reads and writes .npy and .npz files. It refuses pickles, since loading one would run code."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import ml_dtypes
import numpy as np

from opgraft._core import Error
from opgraft.base.paths import StrPath, atomic_write, existing_file

_MAGIC_NUMBERS = (b"\x93NUMPY", b"PK")  # Of .npy and .npz files.


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.dtype("V2"):  # How NumPy saves bfloat16.
        return np.asarray(array.view(ml_dtypes.bfloat16))
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def load_arrays(path: StrPath) -> np.ndarray | dict[str, np.ndarray]:
    with existing_file(path).open("rb") as file:
        if not file.read(8).startswith(_MAGIC_NUMBERS):
            raise Error(f"{path} is not a numeric .npy or .npz file: write one with numpy.save")
        file.seek(0)
        try:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except MemoryError as error:
            raise Error(f"{path} does not fit in memory: {error}") from error
        except Exception as error:  # NumPy, zipfile and each decompressor have their own kinds.
            if "allow_pickle" in str(error):
                raise Error(
                    f"{path} is not a numeric .npy or .npz file: it holds Python objects"
                ) from error
            raise Error(f"{path} is truncated or damaged: {error}") from error
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):
            raise Error(f"{path} is not a numeric .npy or .npz file: {name!r} in it is no array")
        if array.dtype.names:
            raise Error(f"{path} is not a numeric .npy or .npz file: it holds records with fields")
    if isinstance(loaded, np.ndarray):
        return _native(loaded)
    return {name: _native(array) for name, array in arrays.items()}


def load_array(path: StrPath) -> np.ndarray:
    loaded = load_arrays(path)
    if isinstance(loaded, dict):
        raise Error(f"{path} must hold one array, as a .npy file does")
    return loaded


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes a .npy file if the name says so, and else a .npz file."""
    is_single = path.suffix.lower() == ".npy"
    if is_single and len(arrays) != 1:
        raise Error(f"the model has {len(arrays)} outputs, so the output file must be a .npz")
    with atomic_write(path) as draft, draft.open("wb") as file:
        if is_single:
            np.save(file, _storable(*arrays.values()), allow_pickle=False)
            return
        # np.savez takes names as keywords, so it fails on an array called "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _storable(array), allow_pickle=False)


def _storable(array: np.ndarray) -> np.ndarray:
    """Returns the array in a type that `numpy.load` reads without pickle."""
    if array.dtype == object:  # How ONNX Runtime returns strings.
        return array.astype(str)
    return array.view("V1") if array.dtype == ml_dtypes.float8_e5m2 else array
