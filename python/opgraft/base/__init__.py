"""The lowest layer: ops, their libraries, the build cache, files and reports.

Importing it imports neither PyTorch nor ONNX.
"""
