"""When the scatters with a reduction are worth replacing."""

from opgraft.base.mappings import leave, take

_HAS_KERNEL = leave("the runtime has a kernel for it, and the op is tuned for TensorRT")
FOR_SCATTERS = {
    "pytorch": _HAS_KERNEL,
    "onnxruntime": _HAS_KERNEL,
    "tensorrt": take("TensorRT 8 ignores a scatter's reduction"),
}
FOR_MEANS = FOR_SCATTERS | dict.fromkeys(
    ("onnxruntime", "tensorrt"), take("ONNX has no scatter that takes the mean")
)
