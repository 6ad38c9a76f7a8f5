"""Tells which calls of PyTorch's operators draw random numbers."""

from collections.abc import Mapping
from typing import Any

import torch

# If one of these arguments is 0 or False, an operator that can draw random numbers draws none.
_SWITCHES = ("train", "training", "p", "dropout", "dropout_p")


def is_random(operator: torch._ops.OpOverload, arguments: Mapping[str, Any]) -> bool:
    """`arguments` has all of the call's by name, also those left at their defaults."""
    is_off = any(arguments.get(name) == 0 for name in _SWITCHES)
    return torch.Tag.nondeterministic_seeded in operator.tags and not is_off
