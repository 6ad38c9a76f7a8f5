"""Reads .npy and .npz files. It refuses pickles, since loading one would run code."""

import zipfile

import ml_dtypes
import numpy as np

from opgraft._core import Error
from opgraft.base.paths import StrPath, existing_file


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.dtype("V2"):  # How NumPy saves bfloat16.
        return np.asarray(array.view(ml_dtypes.bfloat16))
    return array.astype(array.dtype.newbyteorder("="), order="C", copy=False)


def load_arrays(path: StrPath) -> np.ndarray | dict[str, np.ndarray]:
    try:
        loaded = np.load(existing_file(path), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return _native(loaded)
        with loaded:
            return {name: _native(np.asarray(loaded[name])) for name in loaded.files}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"{path} is truncated, or is not a numeric .npy or .npz file") from error


def load_array(path: StrPath) -> np.ndarray:
    loaded = load_arrays(path)
    if isinstance(loaded, dict):
        raise Error(f"{path} must hold one array, as a .npy file does")
    return loaded
