"""Times TensorRT engines with deformable attention: stock, with NVIDIA's plugin, and grafted."""

import argparse
from collections.abc import Callable

import attention_models
import engines
import numpy as np
import onnx_ir as ir
import torch

from opgraft.graph.builder import Builder
from opgraft.graph.edits import Editor
from opgraft.graph.graft import graft_model
from opgraft.graph.inference import constant_of

MODELS = {
    "encoder-layer": attention_models.encoder_layer,
    "decoder-layer": attention_models.decoder_layer,
    "deformable-detr": attention_models.deformable_detr,
    "rt-detr": attention_models.rt_detr,
}


def unfused(stock: ir.Model) -> ir.Model:
    return graft_model(stock, ops=["ms_deform_attn"])[0]


def _in_int32(table: ir.Value | None) -> np.ndarray:
    tensor = constant_of(table)
    assert tensor is not None
    return tensor.numpy().astype(np.int32)


def with_nvidias_plugin(stock: ir.Model) -> ir.Model:
    """NVIDIA's plugin has the inputs of ms_deform_attn, but keeps an axis for the heads."""
    model = unfused(stock)
    editor = Editor(model)
    for node in [node for node in model.graph if node.op_type == "ms_deform_attn"]:
        graph = Builder(model.opset_imports[""])
        value, *tables, locations, weights = node.inputs
        tables = [graph.constant(_in_int32(each)) for each in tables]
        y = graph.MultiscaleDeformableAttnPlugin_TRT(value, *tables, locations, weights)
        editor.replace(node, graph.nodes, [graph.Reshape(y, [0, 0, -1])])
    return model


def variants(stock: ir.Model) -> dict[str, Callable[[], ir.Model]]:
    return {
        "stock": lambda: stock,
        "NVIDIA's plugin": lambda: with_nvidias_plugin(stock),
        "grafted, unfused": lambda: unfused(stock),
        "grafted": lambda: graft_model(stock)[0],
    }


def detection_error(found: engines.Inputs, expected: engines.Inputs) -> float:
    """The median relative error of a query's logits and box, against the nearest expected query.

    RT-DETR picks its queries by score, so rounding reorders them and replaces a few.
    """
    ours, theirs = (torch.cat(list(each), -1)[0].double() for each in (found, expected))
    return float((torch.cdist(theirs, ours).amin(1) / theirs.norm(dim=1)).median())


def error_metric(name: str) -> engines.Metric:
    return detection_error if name == "rt-detr" else engines.largest_error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    engines.add_arguments(parser)
    args = parser.parse_args()
    for name in args.models:
        torch.manual_seed(0)
        model, inputs = MODELS[name]()
        with torch.no_grad():
            outputs = model(*inputs)
        print(name)
        expected = outputs if isinstance(outputs, tuple) else [outputs]
        engines.compare(
            variants(engines.exported(model, inputs)), inputs, expected, args, error_metric(name)
        )


if __name__ == "__main__":
    main()
