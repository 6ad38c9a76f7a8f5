"""The PyTorch layer: registers ops with PyTorch, and exports, grafts and compiles models."""

# Importing torch runs the hook that imports several modules of this package. It has to finish
# before any of them starts, or the hook would find that module half imported.
import torch  # noqa: F401
