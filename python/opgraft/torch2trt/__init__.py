"""The torch2trt API: converters handle chosen calls, and the rest is exported through ONNX."""

from opgraft.torch2trt.conversion import torch2trt
from opgraft.torch2trt.converters import ConversionContext, tensorrt_converter
from opgraft.torch2trt.module import TRTModule

__all__ = ["ConversionContext", "TRTModule", "tensorrt_converter", "torch2trt"]
