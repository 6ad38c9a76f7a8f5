"""Every feature of an op, and every bundled op, inside a real engine."""

import json

import pytest
import torch
from sample_ops import CASES, make_call
from support import assert_matches_oracle, engine_of, tensorrt_version
from torch.export import Dim
from torch.nn import functional
from torch.utils import _pytree as pytree

import opgraft
from opgraft import ops
from opgraft.base.accuracy import relative_error
from opgraft.pytorch.arguments import tensors_in
from opgraft.runtimes.trt.package import load_package
from opgraft.tools.selftest import selftest

pytestmark = pytest.mark.tensorrt
IN_ENGINES = (
    "TensorRT engine",
    "embedded library",
    "reload without PyTorch",
    "CUDA graph of an engine",
)


@pytest.mark.parametrize("op", opgraft.load(opgraft.library_path()), ids=lambda op: op.name.name)
def test_selftest(op):
    findings = {each.check: each for each in selftest([op])}
    assert [each for each in findings.values() if each.status == "failed"] == []
    checks = IN_ENGINES[::3] if tensorrt_version() == (8, 5) else IN_ENGINES
    assert [findings[check] for check in checks if findings[check].status != "passed"] == []


@pytest.mark.parametrize("case", CASES)
def test_each_feature_at_another_size(samples, case):
    name, args, attributes = make_call(case, device="cuda")
    op = getattr(samples, name)

    def function(*tensors):
        given = iter(tensors)
        return op(*pytree.tree_map_only(torch.Tensor, lambda _: next(given), args), **attributes)

    larger = args if case == "size input" else make_call(case, n=8, device="cuda")[1]
    pairs = list(zip(tensors_in(args), tensors_in(larger), strict=True))
    dynamic = tuple(
        {i: Dim.DYNAMIC for i in range(a.dim()) if a.shape[i] != b.shape[i]} for a, b in pairs
    )
    names = [f"x{index}" for index in range(len(pairs))]
    profile = {x: (a.shape, a.shape, b.shape) for x, (a, b) in zip(names, pairs, strict=True)}
    # On TensorRT 10 the builder picks a tactic, and "workspace" reports which.
    attributes |= {"tactic": 1} if case == "workspace" else {}
    engine = engine_of(
        function, tuple(tensors_in(args)), dynamic, input_names=names, profile=profile
    )
    for call in (larger, args):
        torch.testing.assert_close(engine(*tensors_in(call)), op(*call, **attributes))


def test_a_size_input_that_follows_another_tensors_shape():
    def function(x, like):
        return ops.interpolate(x, like.shape[2:], mode="bilinear")

    free = {2: Dim("h", min=2, max=40), 3: Dim("w", min=2, max=50)}
    x = torch.randn(1, 3, 7, 9, device="cuda")
    engine = engine_of(function, (x, torch.empty(1, 1, 12, 14).cuda()), (None, free))
    for size in ((40, 50), (2, 2), (13, 31)):
        found = engine(x, torch.empty(1, 1, *size).cuda())
        torch.testing.assert_close(found, functional.interpolate(x, size, mode="bilinear"))


def test_an_op_that_has_only_int64(tmp_path):
    (source := tmp_path / "halve.cu").write_text("""
        #include <opgraft/opgraft.h>
        using namespace opgraft;
        struct Halve {
          static constexpr auto schema = op("test::halve").inputs("x").outputs("y");
          Shape shape(Rule&, Shape x) const { return x; }
          using dtypes = Types<int64_t>;
          template <class I, class Ctx>
          static void run(Ctx ctx, const Halve&, In<I> x, Out<I> y) {
            ctx.for_each(y.numel(), [=] OPGRAFT_HD(int64_t i) { y[i] = x[i] / 2; });
          }
        };
        OPGRAFT_REGISTER(Halve);""")
    x = torch.tensor([[-(2**31), -7, -1], [0, 9, 2**31 - 1]], device="cuda")
    found = engine_of(opgraft.load(source).halve, x)(x)
    torch.testing.assert_close(found, x.div(2, rounding_mode="trunc"))


def test_indices_of_nms_go_on_as_int64():
    def function(boxes, scores):
        keep = ops.nms(boxes, scores, 0.3)
        return keep + 5, boxes[keep]

    corners = torch.rand(50, 2, device="cuda") * 20
    args = (torch.cat([corners, corners + 8], 1), torch.rand(50, device="cuda"))
    torch.testing.assert_close(engine_of(function, args)(*args), function(*args))


class Warp(torch.nn.Module):
    """An identity warp whose grid is computed in fp32 from a flow, between two convolutions."""

    def __init__(self, width):
        super().__init__()
        self.before, self.after = (torch.nn.Conv2d(8, 8, 1) for _ in range(2))
        centres = [(torch.arange(n) * 2 + 1) / n - 1 for n in (width, 2)]
        self.grid = torch.stack(torch.meshgrid(*centres, indexing="xy"), -1)[None].cuda()

    def forward(self, x, flow):
        return self.after(ops.grid_sample(self.before(x), self.grid + flow * 0.5))


@pytest.mark.parametrize("how", ["exported in fp16", "narrowed"])
def test_coordinates_stay_fp32(how):
    """In fp16, a coordinate would miss its pixel of the 3840 by up to one."""
    dtype, precision = (torch.float32, "fp16") if how == "narrowed" else (torch.float16, None)
    model = Warp(3840).eval().cuda().to(dtype)
    args = (torch.randn(1, 8, 2, 3840).cuda().to(dtype), torch.zeros(1, 2, 3840, 2).cuda())
    engine = engine_of(model, args, precision=precision, optimization_level=3)
    with torch.no_grad():
        assert (
            0 < relative_error(engine(*args).cpu(), model.after(model.before(args[0])).cpu()) < 3e-3
        )


def test_an_fp16_graph_is_not_widened_around_a_plugin():
    def half(*shape):
        return torch.rand(shape, device="cuda").half()

    levels = (torch.tensor([[8, 8]]).int().cuda(), torch.zeros(1).int().cuda())
    args = (half(1, 64, 8, 32), *levels, half(1, 64, 8, 1, 4, 2), half(1, 64, 8, 1, 4))
    engine = engine_of(ops.ms_deform_attn, args, optimization_level=3)
    assert torch.equal(engine(*args), ops.ms_deform_attn(*args))
    loaded = engine.runner.engine()
    report = loaded._engine.create_engine_inspector().get_engine_information(
        loaded.flavour.trt.LayerInformationFormat.JSON
    )
    assert len(json.loads(report)["Layers"]) == 1, report


def test_only_what_the_model_has_in_fp32_is_pinned_to_it(monkeypatch):
    if tensorrt_version().major > 8:
        pytest.skip("later versions keep the model's types by themselves")
    api, pinned = load_package("tensorrt").api, set()

    def configure(config, network, ops):
        type(api).configure(api, config, network, ops)
        pinned.update(layer.type.name for layer in network if layer.precision_is_set)

    monkeypatch.setattr(api, "configure", configure)
    args = (torch.randn(1, 8, 2, 64).cuda(), torch.zeros(1, 2, 64, 2).cuda())
    engine_of(Warp(64).eval().cuda(), args, precision="fp16")
    # The grid's arithmetic is pinned, but neither the convolution before the plugin nor behind it.
    assert ("ELEMENTWISE" in pinned, "CONVOLUTION" in pinned) == (True, False)


def test_bf16_runs_or_is_refused_by_name():
    x = torch.randn(2, 3, device="cuda").bfloat16()
    if tensorrt_version().major > 8:
        assert_matches_oracle(ops.silu, engine_of(ops.silu, x)(x), x)
        return
    with pytest.raises(opgraft.Error, match=r"TensorRT 8\.\d cannot take input .* bfloat16"):
        engine_of(ops.silu, x)


def test_a_scale_that_no_ratio_follows_stops_the_build():
    def function(x):
        return ops.interpolate(x, scale_factor=0.7, mode="linear")

    with pytest.raises(opgraft.Error, match=r"the scale 0\.7 takes the extent 90 to 62"):
        engine_of(function, torch.ones(1, 1, 20).cuda(), ({2: Dim("w", min=10, max=100)},))


def test_a_shape_that_breaks_the_rule_is_an_error_and_the_next_call_works():
    args = (torch.randn(2, 1, 4, 4).cuda(), torch.rand(2, 3, 3, 2).cuda())
    profile = {
        name: ((1, *x.shape[1:]), x.shape, (4, *x.shape[1:]))
        for name, x in zip("ab", args, strict=True)
    }
    engine = engine_of(
        ops.grid_sample, args, ({0: Dim.DYNAMIC},) * 2, input_names=["a", "b"], profile=profile
    )
    with pytest.raises(opgraft.Error):
        engine(args[0], args[1][:1])
    torch.testing.assert_close(engine(*args), ops.grid_sample(*args))
