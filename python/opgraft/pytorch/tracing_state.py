"""Says whether the running code is being traced, and what for."""

import torch


def is_exporting() -> bool:
    """Whether torch.export is tracing. Use this in place of `torch.compiler.is_exporting`."""
    return torch.compiler.is_exporting()


# In PyTorch 2.11, torch.compile takes `torch.compiler.is_exporting()` for true. With this mark, it
# runs the function instead. `torch.compiler.assume_constant_result` sets the same mark, but takes a
# second to import the compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_in_any_export() -> bool:
    """Whether torch.export or the legacy exporter is tracing."""
    return is_exporting() or torch.jit.is_tracing()


def is_traced() -> bool:
    """Whether torch.compile, torch.export or the legacy exporter is tracing."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
