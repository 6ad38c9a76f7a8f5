"""Folds a norm into the constant weights of the layer before it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opgraft.graph.inference import Inference
from opgraft.graph.patterns import constant_array, only_consumer, producer


def _constant(value: ir.Value | None, inference: Inference) -> np.ndarray | None:
    while identity := producer(value, "Identity"):  # Exporters share equal weights this way.
        value = identity.inputs[0]
    return constant_array(value, inference)


def layer_arrays(
    values: Sequence[ir.Value | None], inference: Inference
) -> list[np.ndarray] | None:
    """Returns a weight, a bias and any further constants. A missing bias becomes zeros."""
    weight, bias, *rest = [*values, None][: max(len(values), 2)]
    if (filters := _constant(weight, inference)) is None:
        return None
    zeros = np.zeros(len(filters), filters.dtype)
    vectors = [zeros if x is None else _constant(x, inference) for x in (bias, *rest)]
    known = [each for each in vectors if each is not None and each.shape == zeros.shape]
    return [filters, *known] if len(known) == len(vectors) else None


def inference_norm_after(value: ir.Value) -> ir.Node | None:
    """Returns the value's only user, if that is a BatchNormalization with fixed statistics."""
    norm = only_consumer(value, "BatchNormalization")
    if norm is None or len(norm.outputs) != 1 or norm.attributes.get_int("training_mode"):
        return None
    return norm


def with_norm(arrays: Sequence[np.ndarray], norm: ir.Node) -> tuple[np.ndarray, np.ndarray]:
    """Takes a weight, a bias and the norm's four inputs. Returns a weight and a bias in float64."""
    filters, shift, gamma, beta, mean, variance = (each.astype(np.float64) for each in arrays)
    scale = gamma / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
    return (filters.T * scale).T, (shift - mean) * scale + beta
