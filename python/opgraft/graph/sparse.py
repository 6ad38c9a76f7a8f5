"""Sparse weights, which the passes see as dense tensors."""

import functools

import numpy as np
import onnx
import onnx_ir as ir

from opgraft._core import Error


class SparseTensor(ir.LazyTensor):
    """Reads as the dense tensor, which is made only on demand. `proto` is the stored form."""

    def __init__(self, proto: onnx.SparseTensorProto) -> None:
        name = proto.values.name
        if onnx.TensorProto.EXTERNAL in (proto.values.data_location, proto.indices.data_location):
            raise Error(f"the sparse tensor {name!r} is in external data, which is not supported")
        dtype, shape = ir.DataType(proto.values.data_type), ir.Shape(proto.dims)
        super().__init__(functools.partial(_dense, proto), dtype, shape, name=name)
        self.proto = proto


def _dense(proto: onnx.SparseTensorProto) -> ir.TensorProtocol:
    try:
        values = ir.serde.deserialize_tensor(proto.values).numpy()
        dense = np.zeros(tuple(proto.dims), values.dtype)
        if values.size:
            # Each index is either a position in the flattened tensor or a row of coordinates.
            indices = ir.serde.deserialize_tensor(proto.indices).numpy()
            target = dense.reshape(-1) if indices.ndim == 1 else dense
            target[tuple(np.atleast_2d(indices.T))] = values
    except (IndexError, ValueError, MemoryError) as error:
        raise Error(f"the sparse tensor {proto.values.name!r} cannot be read: {error}") from error
    return ir.tensor(dense)
