"""Damaged input gives a result or an opgraft.Error, and nothing else.

OPGRAFT_FUZZ_SCALE multiplies the rounds, here and in the C++ tests.
"""

import contextlib
import math
import os
import random
import struct

import onnx_ir as ir
import pytest

import opgraft
from opgraft import _core, ops
from opgraft.graph.graft import graft_model
from opgraft.plugin.proto import parse_proto
from opgraft.tools.input_generation import find_example

SCALE = int(os.environ.get("OPGRAFT_FUZZ_SCALE", "1"))


def mutations(seed, pieces, rounds):
    draw = random.Random(0)
    for _ in range(rounds * SCALE):
        changed = seed
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(changed) + 1)
            piece = draw.choice(pieces)
            changed = changed[:at] + piece + changed[at + draw.choice([0, 1, len(piece), 7]) :]
        yield changed


def test_proto_text():
    seed = """optional int64 a = 1 [default = -0x1F]; repeated float b = 2; // Two.
        string c = 3 [default = "x\\n"]; /* Then */ bytes d = 4; double e = 5 [default = 1e3];"""
    pieces = [
        *"\"'\\[]{}=;,-.0\0é²",
        "",
        "9" * 5000,
        "inf",
        "1e999",
        "\\x",
        "\\777",
        "\\ud800",
        "\ud800",
        "/*",
        "bool",
    ]
    accepted = 0
    for text in mutations(seed, pieces, 5000):
        with contextlib.suppress(opgraft.Error):
            accepted += bool(parse_proto(text))
    assert 0 < accepted < 5000 * SCALE


def test_legacy_plugin_bytes():
    seed = struct.pack("<5qiiBi", 3, 4, 5, 6, 7, 1, 2, 0, 1)
    outcomes = set()
    for data in mutations(seed, [b"", b"\0", b"\1", b"\xff" * 4, b"\x80"], 150):
        inputs = [ir.val(name, ir.DataType.FLOAT, [1, 2, 2, 2]) for name in ("x", "grid")]
        attributes = [ir.AttrString("name", "GridSampler"), ir.AttrString("data", data)]
        node = ir.Node("", "TRT_PluginV2", inputs, attributes, outputs=[ir.val("y")])
        graph = ir.Graph(inputs, node.outputs, nodes=[node], opset_imports={"": 11})
        outcomes |= {each.grafted for each in graft_model(ir.Model(graph, ir_version=7))[1]}
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "op", [x for x in vars(ops).values() if isinstance(x, opgraft.Op)], ids=str
)
def test_extreme_extents_and_attributes(op):
    """What a rule accepts has sizes that fit, so no kernel ever gets a size that has wrapped."""
    given = {"size": [3, 3]} if op is ops.interpolate else {}
    example, draw = find_example(op, given), random.Random(0)
    extremes = [0, 1, 2**24, 2**31 - 1, 2**31, 2**32 + 2, 2**62, 2**63 - 1]
    numbers = [each for each in op.schema.attributes if each.kind in ("int", "float", "double")]
    accepted = 0
    for _ in range(500 * SCALE):
        swaps = {
            draw.choice(draw.choice(example.small)): draw.choice(extremes)
            for _ in range(draw.randrange(3))
        }
        shapes = [[swaps.get(extent, extent) for extent in shape] for shape in example.small]
        attributes = dict(example.attributes)
        for each in draw.sample(numbers, draw.randint(0, min(len(numbers), 2))):
            value = draw.choice(
                [-1, -(2**63), *extremes, *[math.nan, math.inf] * (each.kind != "int")]
            )
            attributes[each.name] = [value] * draw.randrange(4) if each.is_list else value
        with contextlib.suppress(opgraft.Error):
            inputs = list(zip(example.dtypes, shapes, strict=True))
            for _, _, extents in _core.Node(op.schema, attributes).infer(inputs).outputs:
                assert all(extent is None or 0 <= extent < 2**63 for extent in extents), (
                    shapes,
                    attributes,
                )
            accepted += 1
    assert accepted


def test_attributes_past_their_limits_are_refused():
    for name, value in [("size", [1] * (2**22 + 1)), ("mode", "x" * (2**27 + 1))]:
        with pytest.raises(opgraft.Error, match=f"{name} must have at most 2\\^22 items"):
            _core.Node(ops.interpolate.schema, {name: value})
