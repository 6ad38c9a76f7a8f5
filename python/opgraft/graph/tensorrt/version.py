"""Parses and compares TensorRT versions."""

import re
from typing import NamedTuple

from opgraft._core import Error

SUPPORTED = "8.5, 8.6, 10 or 11"


class Version(NamedTuple):
    major: int
    minor: int

    @property
    def is_supported(self) -> bool:
        return self in ((8, 5), (8, 6)) or self.major >= 10

    def __str__(self) -> str:
        return f"TensorRT {self.major}.{self.minor}"


def parse_target(target: str) -> Version:
    """Reads "tensorrt:8.6", "tensorrt:10.3.0.26" or "tensorrt:11"."""
    match = re.fullmatch(r"tensorrt:(\d{1,2})(?:\.(\d{1,2})(?:\.\d+)*)?", target.strip().lower())
    version = match and Version(int(match[1]), int(match[2] or 0))
    if not version or not version.is_supported:
        raise Error(f"the target must be tensorrt:VERSION, with {SUPPORTED}, got {target!r}")
    return version
