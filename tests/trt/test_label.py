"""What is read from a plan before TensorRT sees it: its label, and whether it holds native code."""

import pytest
from onnx import TensorProto

import opgraft
from opgraft.runtimes.trt.engine import Engine
from opgraft.runtimes.trt.label import Label, PortLabel, read_label


def plan_with(contents):
    return b"ftrt\0\1" + contents + b"}{\0\xff"


def test_a_label_of_format_1_still_reads():
    text = (
        b'opgraft-engine:{"format": 1, "module": "tensorrt", '
        b'"ops": {"demo::gamma": "libgamma.so"}, "embedded": true}'
    )
    label = read_label(plan_with(text))
    assert label == Label("tensorrt", {"demo::gamma": "libgamma.so"}, embedded=True)
    assert (label.inputs, label.outputs) == ([], [])


def test_a_label_of_format_2_keeps_its_ports_in_order():
    inputs = [
        PortLabel('z "ünd"\n}', TensorProto.FLOAT16, TensorProto.FLOAT16, [-1, 3]),
        PortLabel("a", TensorProto.INT64, TensorProto.INT32, [2], is_shape_tensor=True),
        PortLabel("scalar", TensorProto.BOOL, TensorProto.BOOL, []),
    ]
    outputs = [PortLabel("y", TensorProto.DOUBLE, TensorProto.FLOAT)]
    written = Label("tensorrt_rtx", {"a::b": "libb.so"}, False, inputs, outputs)
    assert written.encode().startswith('opgraft-engine:{"format": 2,')
    label = read_label(plan_with(written.encode().encode()))
    # Labels compare equal whatever their ports are.
    assert (label, label.inputs, label.outputs) == (written, inputs, outputs)


@pytest.mark.parametrize("label", ["", Label(embedded=False).encode()], ids=["none", "denies it"])
def test_an_untrusted_plan_with_a_library_is_refused_whatever_its_label(label):
    header = opgraft.library_path().read_bytes()[:4096]
    with pytest.raises(opgraft.Error, match=r"holds native code \(a library\).*trusted"):
        Engine(plan_with(label.encode() + b"\0" + header))


@pytest.mark.parametrize("holds", ["gpu code", "a trusted library"])
def test_other_plans_get_past_that_check(holds):
    header = bytearray(opgraft.library_path().read_bytes()[:64])
    if holds == "gpu code":
        header[18:20] = (190).to_bytes(2, "little")  # e_machine = EM_CUDA
    label = Label(ops={"acme::warp": "libacme.so"}).encode().encode()
    with pytest.raises(opgraft.Error, match="needs acme::warp"):  # That is the next check.
        Engine(plan_with(label + b"\0" + header), trusted=holds == "a trusted library")
