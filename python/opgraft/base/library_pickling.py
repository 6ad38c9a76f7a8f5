"""Op libraries inside pickles, for processes that have neither the files nor a compiler."""

from collections.abc import Iterable
from pathlib import Path

from opgraft._core import Error
from opgraft.base.library import cached_copy, load
from opgraft.base.op import loaded_ops
from opgraft.base.paths import library_path

FORMAT_VERSION = 1
PackedLibraries = tuple[int, list[tuple[str, bytes]]]


def pack(libraries: Iterable[Path]) -> PackedLibraries:
    """Returns the libraries' names and bytes, except for the bundled one, which is always there."""
    own = sorted(set(libraries) - {library_path().resolve()})
    return FORMAT_VERSION, [(path.name, path.read_bytes()) for path in own]


def unpack(shipment: PackedLibraries) -> None:
    """Loads the libraries that `pack` returned, unless identical ones are loaded already."""
    version, libraries = shipment
    if version > FORMAT_VERSION:
        raise Error(f"this was pickled by a newer opgraft, in format {version}: upgrade")
    active = {op.library_path for op in loaded_ops()}
    for name, contents in libraries:
        if not any(x.name == name and x.is_file() and x.read_bytes() == contents for x in active):
            load(cached_copy(name, contents))
