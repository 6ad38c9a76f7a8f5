"""All that needs PyTorch."""

# Before any module here, since importing torch sets off the hook that imports several of them.
import torch  # noqa: F401
