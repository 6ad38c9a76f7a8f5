"""Runs models on ONNX Runtime and TensorRT, and builds the fields that plugins are created with."""
