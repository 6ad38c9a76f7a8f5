"""ONNX graphs with custom nodes. Nothing here needs PyTorch."""
