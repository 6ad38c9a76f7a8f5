"""Files from other projects' exporters: what `graft` maps, what it leaves, and what is said."""

import numpy as np
import nvidia_nodes  # noqa: F401 (it adds to CASES)
import onnx_ir as ir
import pytest
import torch
from foreign_nodes import CASES
from support import op_types, plain_session, run_session, tensorrt_version, text_model
from tensorrt_attempts import run_all

import opgraft
from opgraft.graph import foreign
from opgraft.graph.diagnosis import diagnose
from opgraft.graph.files import save_model
from opgraft.graph.graft import graft_model
from opgraft.graph.lower import lower
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.engine import Engine
from opgraft.runtimes.trt.package import load_package

# The first output whose type does not follow the inputs'.
FIXED_TYPES_FROM = {"NMS_TRT": 1, "NMSDynamic_TRT": 1, "CustomEmbLayerNormPluginDynamic": 0}


def model_of(name, opset, is_dynamic=False, dtype=torch.float32):
    """Returns the model, its inputs and its expected outputs."""
    node, make, arguments = CASES[name]
    inputs, outputs, attributes = make(*arguments)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    typed_outputs = FIXED_TYPES_FROM.get(node, len(outputs))
    outputs[:typed_outputs] = (
        x.to(dtype) if x.is_floating_point() else x for x in outputs[:typed_outputs]
    )

    def typed(tensor, name, shape):
        return ir.Value(
            name=name, type=ir.TensorType(ir.tensor(tensor).dtype), shape=ir.Shape(shape)
        )

    # InverseTRT needs the size of its matrices.
    fixed = 2 if node == "InverseTRT" else 0
    values = [
        typed(
            x,
            f"x{i}",
            [None] * (x.dim() - fixed) + [*x.shape[x.dim() - fixed :]] if is_dynamic else x.shape,
        )
        for i, x in enumerate(inputs)
    ]
    results = [typed(y, f"y{i}", [None] * y.dim()) for i, y in enumerate(outputs)]
    attributes = {
        k: ir.tensor(v) if isinstance(v, np.ndarray) else v for k, v in (attributes or {}).items()
    }
    domain, _, op_type = node.rpartition("::")
    nodes = [ir.node(op_type, values, attributes, domain=domain, outputs=results, name="theirs")]
    graph = ir.Graph(values, results, nodes=nodes, opset_imports={domain: 1, "": opset}, name="g")
    return ir.Model(graph, ir_version=8), inputs, outputs


def grafted(model):
    result, decisions = graft_model(model, "onnxruntime", only_custom=True)
    assert [(each.where, each.grafted) for each in decisions] == [("theirs", True)], decisions
    return result


def results(session, inputs):
    found = run_session(session, *inputs)
    return [found] if torch.is_tensor(found) else list(found)


def assert_gives(session, inputs, outputs, tolerance=1e-4):
    assert_equal(results(session, inputs), outputs, tolerance)


def assert_equal(found, outputs, tolerance=1e-4):
    for x, y in zip(found, outputs, strict=True):
        is_bits = y.is_floating_point() and y.abs().max() < 1e-38  # As NMS_TRT's counts are.
        torch.testing.assert_close(x, y, rtol=tolerance, atol=0 if is_bits else tolerance)


@pytest.mark.parametrize(("opset", "is_dynamic"), [(11, False), (18, True)])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_kept_grafted_and_lowered(tmp_path, name, opset, is_dynamic):
    model, inputs, outputs = model_of(name, opset, is_dynamic)
    save_model(model := grafted(model), path := tmp_path / "m.onnx")
    assert_gives(opgraft.session(path), inputs, outputs)
    has_standard_form = name not in ("mmdeploy::NMSRotated",)
    if has_standard_form and lower(model, may_raise_opset=True):
        save_model(model, path)
        assert_gives(plain_session(path), inputs, outputs)


@pytest.mark.parametrize("name", CASES)
def test_fp16_keeps_its_type(tmp_path, name):
    model, inputs, outputs = model_of(name, 13, dtype=torch.float16)
    save_model(grafted(model), path := tmp_path / "m.onnx")
    if any(
        word in name
        for word in ("NMS", "NonMax", "Propos", "RPROI", "Detection", "RotateTRT2", "GridSample3D")
    ):
        # Rounding the inputs changes which boxes are kept and which pixel is nearest.
        found = results(opgraft.session(path), inputs)
        assert [y.dtype for y in found] == [y.dtype for y in outputs]
    else:
        assert_gives(opgraft.session(path), inputs, outputs, 5e-2)


def test_a_node_stays_if_onnx_runtime_could_not_load_its_replacement():
    [decision] = graft_model(model_of("RPROI_TRT", 22)[0], "onnxruntime", only_custom=True)[1]
    assert not decision.grafted
    assert "up to opset 21" in decision.why


def differences(found, outputs):
    try:
        assert not isinstance(found, str), found
        assert_equal([torch.as_tensor(x) for x in found], outputs, 2e-3)  # TF32 rounds so much.
    except AssertionError as error:
        return " ".join(str(error).split())[:300]
    return None


NVIDIAS = [name for name, (node, make, _) in CASES.items() if make.__module__ == "nvidia_nodes"]
NVIDIAS += [x for x in CASES if x.startswith(("Batched", "Crop", "CustomEmb", "Disentangled"))]
# The plugins of 8.6.0 refuse these cases, or abort on them. BatchedNMS_TRT finds nothing if
# keepTopK is above topK.
NOT_RUN_BY_8_6 = (
    "PriorBox_TRT-0", "Proposal", "ProposalLayer_TRT", "GenerateDetection_TRT-False", "RPROI_TRT",
    "BatchedNMS_TRT-1-1-8-20",
)  # fmt: skip
IN_ENGINES = [x for x in NVIDIAS if x != "RPROI_TRT"]
IN_ENGINES += [x for x in CASES if any(word in x for word in ("Soft", "PSA", "PrRoI", "CustomQKV"))]


@pytest.mark.tensorrt
@pytest.mark.slow
def test_nvidias_own_plugins_give_the_results_of_the_cases(tmp_path):
    if tensorrt_version().major > 8:
        pytest.skip("later versions lack many of these plugins")
    cases = {name: model_of(name, 13) for name in NVIDIAS if name not in NOT_RUN_BY_8_6}
    jobs = {name: (model, [x.numpy() for x in xs]) for name, (model, xs, _) in cases.items()}
    found = run_all(load_package("tensorrt"), jobs, tmp_path)
    # This plugin's images come in the order in which they finish, and the last row repeats.
    for rows in (found["EfficientNMS_ONNX_TRT-3"], cases["EfficientNMS_ONNX_TRT-3"][2]):
        rows[0] = torch.as_tensor(rows[0]).unique(dim=0)
    wrong = [f"{x}: {why}" for x in cases if (why := differences(found[x], cases[x][2]))]
    assert not wrong, "\n".join(wrong)


@pytest.mark.tensorrt
@pytest.mark.slow
@pytest.mark.parametrize("name", IN_ENGINES)
def test_an_engine_of_the_grafted_node_gives_the_result(tmp_path, name):
    model, inputs, outputs = model_of(name, 17)
    save_model(grafted(model), path := tmp_path / "m.onnx")
    plan = build_engine(path, {}, BuildOptions(optimization_level=0)).plan
    found = Engine(plan, trusted=True).run_arrays(
        {f"x{i}": x.numpy() for i, x in enumerate(inputs)}
    )
    assert not (why := differences(found, outputs)), why


def test_every_rewrite_has_a_case():
    tested = {node.rpartition("::")[2] for node, *_ in CASES.values()}
    assert {mapping.op_type for mapping in foreign.MAPPINGS} <= tested


@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        ("mmdeploy::GridPriorsTRT", {"stride_h": None}, "must have the attribute stride_h"),
        ("mmdeploy::GridPriorsTRT", {"stride_h": [1, 2]}, "stride_h must be int"),
        ("mmcv::MMCVCARAFE-3-2-2", {"scale_factor": 1.5}, "scale_factor must be int"),
        ("mmcv::MMCVCARAFE-3-2-2", {"kernel_size": 4}, "kernel_size must be odd"),
        ("mmcv::cummin", {"dim": 2}, "one of 2 axes"),
        ("BatchedNMSDynamic_TRT-3-0", {"caffeSemantics": 0}, "without caffeSemantics"),
        ("CustomQKVToContextPluginDynamic-1", {"type_id": 1}, "depends on the GPU"),
        ("CustomEmbLayerNormPluginDynamic", {"full_mask": 1}, "depends on the GPU"),
        ("NMS_TRT-0-1-0", {"inputOrder": [0, 1, 3]}, "inputOrder must have 0, 1 and 2"),
        ("PriorBox_TRT-1", {"maxSize": [9.0, 20.0]}, "maxSize must be 1 positive numbers"),
        ("ProposalLayer_TRT", {"image_size": [3, 10**6, 10**6]}, "from 1 to 8192"),
        ("PyramidROIAlign_TRT-0-2", {"sampling_ratio": 0}, "roi_coords_transform=0"),
    ],
)
def test_a_form_that_differs_is_left_and_listed(cli, tmp_path, name, change, why):
    model = model_of(name, 13)[0]
    for key, value in change.items():
        model.graph[0].attributes.pop(key, None)
        model.graph[0].attributes.update(
            {x.name: x for x in ir.convenience.convert_attributes({key: value})}
        )
    save_model(model, path := tmp_path / "m.onnx")
    status, result, _ = cli("graft", path, "-o", tmp_path / "g.onnx")
    assert (status, result["foreign"]) == (0, {CASES[name][0]: ["theirs"]})
    assert why in result["nodes"][0]["why"]
    assert ["opgraft graft" in each.fix for each in diagnose(model)] == [False]


@pytest.mark.parametrize("domain", ["", "com.microsoft", "their.own"])
def test_a_plugin_is_found_in_any_domain_and_the_advice_is_to_graft(cli, tmp_path, domain):
    model, inputs, outputs = model_of("GridSampler2DTRT-4-5", 13)
    model.graph[0].domain = domain
    model.opset_imports.setdefault(domain, 1)
    save_model(model, path := tmp_path / "m.onnx")
    advice = "run `opgraft graft`, which replaces it with opgraft::grid_sample"
    assert [each.fix for each in diagnose(model)] == [advice]
    with pytest.raises(opgraft.Error, match=advice):
        opgraft.session(path)
    assert cli("graft", path, "-o", path)[1]["foreign"] == {}
    assert_gives(opgraft.session(path), inputs, outputs)


def test_a_function_of_the_same_name_is_not_a_plugin(cli, tmp_path):
    text = """g (float[2] x) => (float[2] y) { y = own.LReLU_TRT<negSlope = 0.5>(x) }
        <domain: "own", opset_import: ["": 20]> LReLU_TRT <negSlope> (x) => (y) { y = Neg(x) }"""
    text_model(path := tmp_path / "m.onnx", text, domains=["own"])
    _, result, _ = cli("graft", path, "-o", path)
    assert (result["nodes"], result["foreign"]) == ([], {})


def test_ops_selects_rewrites_only_with_all():
    model = model_of("Clip_TRT", 13)[0]
    assert [len(graft_model(model, ops=[word])[1]) for word in ("silu", "all")] == [0, 1]


def test_lower_converts_the_other_nodes_to_the_opset_that_it_needs(cli, tmp_path):
    text = """g (float[1,2,3,4] x, float[1,3,3,2] grid) => (float[1,2,3,3,1] y)
        <float[1] two = {2}> {
        sampled = mmcv.grid_sampler(x, grid)
        doubled = Mul(sampled, two)
        weights = Softmax<axis = 2>(doubled)
        y = Unsqueeze<axes = [4]>(weights) }"""
    text_model(path := tmp_path / "m.onnx", text, opset=11, ir_version=8, domains=["mmcv"])
    cli("graft", path, "-o", path)
    inputs = torch.randn(1, 2, 3, 4), torch.randn(1, 3, 3, 2)
    wanted = results(opgraft.session(path), inputs)
    assert cli("lower", path, "-o", path)[1]["opset"] == 16
    assert "GridSample" in op_types(path)
    assert_gives(plain_session(path), inputs, wanted)


@pytest.mark.parametrize("name", ["RotateTRT-0", "BatchedNMS_TRT-1-1", "GridSampler2DTRT-4-5"])
def test_a_node_stays_if_the_opset_is_too_old_for_its_replacement(tmp_path, name):
    model, inputs, outputs = model_of(name, 9)
    model, [decision] = graft_model(model, "onnxruntime", only_custom=True)
    if decision.grafted:
        save_model(model, path := tmp_path / "m.onnx")
        assert_gives(opgraft.session(path), inputs, outputs)
    else:
        assert "needs opset 11, but the model has 9" in decision.why


@pytest.mark.parametrize("dtype", [ir.DataType.INT64, ir.DataType.FLOAT])
def test_outputs_get_their_declared_types_and_may_be_omitted(tmp_path, dtype):
    model, inputs, (count, boxes, *_) = model_of("BatchedNMS_TRT-1-1", 13)
    model.graph.outputs[0].dtype = dtype
    for _ in range(2):
        model.graph.outputs.pop().name = ""
    save_model(grafted(model), path := tmp_path / "m.onnx")
    wanted = torch.from_numpy(count.numpy().astype(dtype.numpy()))
    assert_gives(opgraft.session(path), inputs, [wanted, boxes])


def test_a_wrong_type_inside_the_model_is_corrected(cli, tmp_path):
    text = """g (float[2,4] boxes, float[2] scores) => (float[] y) <float[k] kept> {
        kept = mmcv.NonMaxSuppression<iou_threshold = 0.5>(boxes, scores)
        y = Gather(scores, kept) }"""
    cli("graft", text_model(path := tmp_path / "m.onnx", text, domains=["mmcv"]), "-o", path)
    inputs = torch.tensor([[0.0, 0, 1, 1]] * 2), torch.tensor([0.25, 0.5])
    assert_gives(opgraft.session(path), inputs, [inputs[1][1:]])
