"""Changing shapes, streams, threads and lifetimes, in real engines."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_matches_oracle, engine_of, run_python
from torch.export import Dim
from torch.nn import functional

import opgraft
from opgraft import ops
from opgraft.pytorch.engine_module import EngineModule

pytestmark = pytest.mark.tensorrt


def randn(*shape):
    return torch.randn(shape, device="cuda")


def boxes_and_scores(count):
    corners = torch.rand(count, 2, device="cuda") * 100
    return torch.cat([corners, corners + 20], 1), torch.rand(count, device="cuda")


def reloaded(compiled, **options):
    return EngineModule(compiled.runner.plan, trusted=True, **options)


def test_each_image_of_a_batch_equals_its_solo_run():
    weight, batch = randn(8, 8, 3, 3), {0: Dim("batch", max=64)}
    x, offset = randn(64, 8, 9, 9), randn(64, 18, 7, 7)
    engine = engine_of(
        lambda x, offset: ops.deform_conv2d(x, offset, weight), (x[:2], offset[:2]), (batch, batch)
    )
    solo = torch.cat([engine(x[i : i + 1], offset[i : i + 1]) for i in range(64)])
    torch.testing.assert_close(solo, ops.deform_conv2d(x, offset, weight), atol=1e-4, rtol=0)
    for count in (1, 2, 33, 64):
        torch.testing.assert_close(
            engine(x[:count], offset[:count]), solo[:count], atol=1e-4, rtol=0
        )


def test_the_ends_of_a_profile_after_reloading():
    def function(x):
        return ops.interpolate(x, scale_factor=2.0, mode="bicubic")

    free = {0: Dim("n", max=4), 2: Dim("h", min=4, max=17), 3: Dim("w", min=4, max=19)}
    engine = reloaded(engine_of(function, randn(2, 3, 8, 8), (free,)))
    for shape in ((4, 3, 17, 19), (1, 3, 4, 4), (3, 3, 7, 13), (4, 3, 17, 19)):
        x = randn(*shape)
        expected = functional.interpolate(x, scale_factor=2.0, mode="bicubic")
        torch.testing.assert_close(engine(x), expected)


def test_nms_into_roi_align_with_five_then_no_then_five_boxes():
    def function(x, boxes, scores):
        kept = boxes[ops.nms(boxes, scores, 1.0)]
        rois = torch.cat([torch.zeros_like(kept[:, :1]), kept], 1)
        return ops.roi_align(x, rois, 7, 0.1)

    x, free = randn(1, 4, 12, 12), {0: Dim.DYNAMIC}
    profile = {"boxes": ((0, 4), (5, 4), (9, 4)), "scores": ((0,), (5,), (9,))}
    engine = engine_of(
        function,
        (x, *boxes_and_scores(5)),
        (None, free, free),
        input_names=["x", *profile],
        profile=profile,
    )
    for count in (5, 0, 5):
        found = engine(x, *(args := boxes_and_scores(count)))
        assert found.shape == (count, 4, 7, 7)
        torch.testing.assert_close(found, function(x, *args))


def test_a_batch_with_an_empty_image_has_no_stale_rows():
    def function(boxes, scores):
        return ops.detection_nms(boxes, scores, score_threshold=0.1, max_detections=6)

    boxes = torch.stack([boxes_and_scores(20)[0] for _ in range(2)])
    scores = torch.rand(2, 20, 3, device="cuda")
    engine = engine_of(function, (boxes, scores))
    assert engine(boxes, scores)[0].tolist() == [6, 6]
    scores[1] = 0
    assert engine(boxes, scores)[0].tolist() == [6, 0]
    torch.testing.assert_close(tuple(engine(boxes, scores)), tuple(function(boxes, scores)))


@pytest.mark.parametrize("side", [3, 1])
def test_wild_points_leave_the_ordinary_ones_right(side):
    x, grid = randn(1, 1, side, side), torch.rand(1, 1, 10, 2, device="cuda") * 2 - 1
    engine = engine_of(ops.grid_sample, (x, grid))
    wild = grid.clone()
    wild[0, 0, ::2, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, 7e7])
    expected = functional.grid_sample(x, grid, align_corners=False)
    torch.testing.assert_close(engine(x, wild)[..., 1::2], expected[..., 1::2])


def test_an_image_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of GPU memory")
    x, grid = (
        torch.zeros(1, 2, 32769, 32768, dtype=torch.float16, device="cuda"),
        torch.ones(1, 1, 1, 2).cuda(),
    )
    x[0, 1, -1, -1] = 1
    try:
        engine = engine_of(
            lambda x, grid: ops.grid_sample(x, grid, align_corners=True), (x, grid), check=False
        )
    except opgraft.Error as refusal:
        assert any(word in str(refusal).lower() for word in ("volume", "elements", "2^31"))
    else:
        assert engine(x, grid).flatten().tolist() == [0, 1]


@pytest.mark.parametrize("stream", ["default", "non-blocking"])
def test_the_plugin_stays_in_order_between_a_product_and_a_sum(stream):
    matrix, grid = randn(2048, 2048), torch.rand(1, 64, 64, 2, device="cuda")
    engine = engine_of(lambda a: ops.grid_sample((a @ a).view(1, 4, 1024, 1024), grid) + 1, matrix)

    def run(index, between):
        given = (matrix + index) @ matrix / 100
        between()
        result = engine(given)
        between()
        return result * 2

    expected = [run(index, torch.cuda.synchronize) for index in range(200)]
    torch.cuda.synchronize()
    with torch.cuda.stream(None if stream == "default" else torch.cuda.Stream()):
        found = [run(index, lambda: None) for index in range(200)]
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def test_nms_engines_of_two_sizes_on_four_threads():
    calls = [boxes_and_scores(count) for count in (16, 4096)]
    engines = [engine_of(lambda b, s: ops.nms(b, s, 0.3), call) for call in calls]
    work = [
        (reloaded(engine), call, ops.nms(*call, 0.3))
        for engine, call in zip(engines, calls, strict=True)
    ]
    work += [(reloaded(engine), *rest[1:]) for engine, rest in zip(engines, work, strict=False)]
    torch.cuda.synchronize()

    def agrees(engine, call, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(engine(*call), expected) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, *zip(*work, strict=True)))


def test_capture_on_the_very_first_call_of_a_process(samples, tmp_path):
    def function(x, grid, index):
        return ops.grid_sample(x, grid) * samples.lookup(index, table=[0.5, 2.0])

    args = (randn(1, 8, 64, 64), randn(1, 64, 64, 2), torch.zeros(64).int().cuda())
    engine_of(function, args, embed=False).save(tmp_path / "m.engine")
    code = """
        import sys, torch
        from opgraft.pytorch.engine_module import EngineModule
        engine = EngineModule.load(sys.argv[1], [sys.argv[2]])
        x, grid = torch.empty(1, 8, 64, 64).cuda(), torch.empty(1, 64, 64, 2).cuda()
        index = torch.zeros(64).int().cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = engine(x, grid, index)
        for _ in range(3):
            x.normal_(), grid.uniform_(-1, 1), index.random_(2)
            graph.replay()
            assert torch.equal(y, engine(x, grid, index))
            expected = torch.nn.functional.grid_sample(x, grid) * (0.5 + 1.5 * index)
            torch.testing.assert_close(y, expected, atol=1e-4, rtol=0)
    """
    run_python(code, tmp_path / "m.engine", samples.path)


def test_outputs_and_workspace_full_of_nan(samples):
    def function(depth, features, *ranks):
        pooled = ops.bev_pool(depth, features, *ranks, [4])
        return pooled, samples.reverse(pooled.flatten())[0]

    ranks = ([0, 1, 2], [0, 0, 0], [0, 0, 2], [0, 2], [2, 1])
    args = [torch.tensor([1.0, 2, 3]), torch.ones(1, 1), *(torch.tensor(x).int() for x in ranks)]
    args = tuple(x.cuda() for x in args)
    engine = reloaded(engine_of(function, args)).engine()

    def dirty(size):
        memory = torch.full((size // 4 + 1,), torch.nan, device="cuda")
        return memory, memory.data_ptr()

    activations, address = dirty(engine.activation_bytes)
    context = engine.new_context(address)
    for _ in range(2):
        activations.fill_(torch.nan)
        outputs = context.run([(x.shape, x.data_ptr()) for x in args], dirty, 0)
        assert [each.memory[:4].tolist() for each in outputs] == [[3, 0, 3, 0], [0, 3, 0, 3]]


def test_loading_and_dropping_an_engine_200_times(samples, tmp_path):
    journal = tmp_path / "journal"
    x = randn(5, 3)
    compiled = engine_of(
        lambda x: samples.ramp(x, period=1 << 18, journal=str(journal)), x, embed=False, check=False
    )
    journal.write_text("")

    for index in range(200):
        first = reloaded(compiled)
        second = first.engine().new_context()
        found = first(x)
        if index % 2:
            del first, second
        else:
            del second, first
    gc.collect()
    assert_matches_oracle(samples.ramp, found, x, period=1 << 18, journal="")
    # Each setup holds 1 MiB on the GPU.
    lines = journal.read_text().split()
    assert lines.count("setup") == lines.count("release") >= 400
