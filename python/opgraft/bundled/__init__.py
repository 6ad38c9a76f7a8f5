"""The Python side of the bundled ops. Importing these must not import PyTorch or ONNX."""
