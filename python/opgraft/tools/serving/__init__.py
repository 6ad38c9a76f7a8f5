"""Packages models and their op libraries for Triton Inference Server."""
