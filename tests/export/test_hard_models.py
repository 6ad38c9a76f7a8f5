"""Tiny models of kinds that need hand work elsewhere: exported and compiled with no edit."""

import functools

import onnx
import pytest
import torch
from detector_models import SIZE, YoloV8, faster_rcnn, mask_rcnn, prepared, retinanet
from hard_models import Dinov2, FourierUnit, GraphNetwork, GroundingDino, Mask2Former, Sam, Whisper
from support import op_types, plain_session, run_session
from torch.export import Dim
from torch.utils import _pytree as pytree

import opgraft
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.package import load_package

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*need different bodies")]

NETWORKS = [Whisper, FourierUnit, GraphNetwork, Dinov2, Sam, GroundingDino, Mask2Former]
# Each with its number of NMS and of NonZero nodes.
DETECTORS = {faster_rcnn: (2, 1), mask_rcnn: (2, 1), retinanet: (1, 1), YoloV8: (1, 0)}
# BERT's tokens for two prompts, whose phrases end at different places.
PROMPTS = torch.tensor([[[101, 7, 1012, 9, 11, 1012, 102]], [[101, 7, 8, 1012, 11, 1012, 102]]])


@functools.cache
def case(kind):
    """Returns the model, some calls of which the first is the example, and the dynamic shapes."""
    torch.manual_seed(0)
    rows, columns = (14 * Dim(name, min=2, max=6) for name in ("rows", "columns"))
    calls = {
        Whisper: [(torch.randn(1, 3200), torch.randint(50, (1, 4)))],
        FourierUnit: [(torch.randn(1, 4, 12, 10),)],
        GraphNetwork: [(torch.randn(12, 4), torch.randint(10, (2, 30)))],
        Dinov2: [(torch.randn(1, 3, *size),) for size in ((42, 56), (28, 28), (84, 70))],
        Sam: [(torch.randn(1, 3, 48, 48), torch.rand(1, 1, 2, 2) * 48, torch.tensor([[[1, 0]]]))],
        GroundingDino: [(torch.rand(1, 3, 32, 40), tokens) for tokens in PROMPTS],
        Mask2Former: [(torch.rand(1, 3, *SIZE),) for _ in range(2)],
    }
    shapes = ({2: rows, 3: columns},) if kind is Dinov2 else None
    return kind().eval().requires_grad_(False), calls[kind], shapes


def assert_equals_model(run, model, calls, tolerance):
    for args in calls:
        found, expected = (pytree.tree_leaves(f(*args)) for f in (run, model))
        for a, b in zip(found, expected, strict=True):
            assert opgraft.relative_error(a.cpu(), b.cpu()) < tolerance


@pytest.mark.parametrize("kind", NETWORKS)
def test_onnx_runtime_equals_pytorch_and_tensorrt_rtx_builds_it(kind, tmp_path):
    (model, calls, shapes), path = case(kind), tmp_path / "m.onnx"
    removals = opgraft.export(model, calls[0], path, shapes, graft=True, fallback=True)
    assert {each.means for each in removals} <= {"rewrite"}
    session = plain_session(path, opgraft.library_path())
    assert_equals_model(functools.partial(run_session, session), model, calls, 1e-4)
    # TensorRT-RTX has no scatter with a reduction, and takes no plugin in its place.
    # test_deformable_models.py has it build deformable attention.
    is_built = kind not in (GraphNetwork, GroundingDino, Mask2Former)
    if is_built and load_package("tensorrt_rtx") and not load_package("tensorrt"):
        profile = {"image": [(1, 3, n, n) for n in (28, 56, 84)]} if shapes else {}
        assert build_engine(path, profile, BuildOptions(optimization_level=0)).plan


@pytest.mark.parametrize("make", DETECTORS)
def test_a_detector_has_fixed_sizes_up_to_its_outputs(make, tmp_path):
    model, path = prepared(make), tmp_path / "m.onnx"
    example, images = torch.rand(2, 1, 3, *SIZE)
    if make is not YoloV8:
        example, images = list(example), list(images)
    opgraft.export(model, (example,), path, graft=True, fallback=True)
    assert tuple(map(op_types(path).count, ("detection_nms", "NonZero"))) == DETECTORS[make]
    wanted = pytree.tree_leaves(model(images))
    assert wanted[0].any(1).sum() > 5
    found = pytree.tree_leaves(run_session(opgraft.session(path), *pytree.tree_leaves(images)))
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def test_a_scatter_with_a_maximum_becomes_a_plugin_for_tensorrt_8(tmp_path):
    (model, calls, _), path = case(GraphNetwork), tmp_path / "m.onnx"
    [removal] = opgraft.export(model, calls[0], path, target="tensorrt:8.6", fallback=True)
    assert (removal.source, removal.means) == ("scatter_reduce_", "bundled op")
    assert [node.op_type for node in onnx.load(path).graph.node].count("scatter_reduce") == 1


@pytest.mark.tensorrt
@pytest.mark.parametrize("kind", NETWORKS)
def test_the_engine_equals_pytorch(kind):
    model, calls, shapes = case(kind)
    options = {"graft": True, "fallback": True, "optimization_level": 0, "check_sizes": False}
    engine = opgraft.compile(model, calls[0], "tensorrt", dynamic_shapes=shapes, **options)
    assert_equals_model(lambda *args: engine(*(x.cuda() for x in args)), model, calls, 1e-2)
