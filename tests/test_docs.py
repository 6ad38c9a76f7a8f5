"""Runs the manual's snippets, each page's in order and in one folder.

A block whose first line names a file is written to it. A comment before a block can exempt it.
"""

import re
import runpy
import shlex
import shutil
import subprocess

import pytest
import torch
from support import EXAMPLES, ROOT, Lambda, text_model
from torch.nn import functional

import opgraft
from opgraft.bundled.bev_pool.cases import frustum_ranks

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"(?:<!-- not run: (.*?) -->\n)?```(\w*)\n(.*?)```", re.DOTALL)
EXCUSES = {"needs TensorRT", "sets up", "takes minutes"}
pytestmark = pytest.mark.filterwarnings("ignore:.*no function body")


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    assert {excuse for excuse, *_ in blocks} <= {"", *EXCUSES}
    return [x[1:] for x in blocks if not x[0] and x[1] not in ("", "text", "json")]


class Warp(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: functional.silu(x))


def my_gamma(x):
    return x.clamp(min=0) ** 2.2


def given(page):
    """What the page takes for granted."""
    x, rand = torch.rand(1, 3, 8, 8), torch.rand
    if page.parent.name == "ops":
        ranks = ("ranks_depth", "ranks_feat", "ranks_bev", "interval_starts", "interval_lengths")
        own = {
            "bev_pool": {"depth": rand(1, 3, 4, 2), "features": rand(1, 4, 2, 8), "grid": [1, 3, 3]}
            | dict(zip(ranks, frustum_ranks((1, 3, 4, 2), 3, 59, 0.1), strict=True)),
            "deform_conv2d": {
                "offset": rand(1, 18, 8, 8),
                "weight": rand(2, 3, 3, 3),
                "bias": rand(2),
                "mask": rand(1, 9, 8, 8),
            },
            "grid_sample": {"grid": rand(1, 2, 2, 2)},
            "ms_deform_attn": {
                "value": rand(1, 4, 2, 8),
                "spatial_shapes": torch.tensor([[2, 2]]),
                "level_start_index": torch.tensor([0]),
                "sampling_locations": rand(1, 3, 2, 1, 4, 2),
                "attention_weights": rand(1, 3, 2, 1, 4),
                "references": rand(1, 3, 1, 2),
                "offsets": rand(1, 3, 16),
                "logits": rand(1, 3, 8),
            },
            "nms": {
                "boxes": rand(5, 4),
                "scores": rand(5),
                "all_boxes": rand(1, 5, 4),
                "all_scores": rand(1, 5, 3),
            },
            "roi_align": {"rois": rand(2, 5), "turned_rois": rand(2, 6)}
            | {f"p{i}": x for i in range(2, 6)},
            "voxelize": {
                "points": rand(9, 4),
                "voxel_size": [0.5] * 3,
                "coors_range": [0, 0, 0, 1, 1, 1],
                "valid": torch.tensor([7]).int(),
            },
        }
        return {"x": x, **own.get(page.stem, {})}
    if page.stem == "aten-plugins":
        return {"x": x, "model": Lambda(lambda x: torch.roll(x, 1, 2))}
    if page.stem == "detectors":
        head = """g (float[1, 4, 9] boxes_in, float[1, 3, 9] logits) => (float[1, 7, 9] y) {
            p = Sigmoid(logits) y = Concat<axis = 1>(boxes_in, p) }"""
        text_model("yolov8n.onnx", head)
        return {}
    if page.stem == "point-clouds":
        return {}
    if page.stem == "diagnosing":
        text_model("model.onnx", "g (float[2] x) => (float[2] y) { y = Relu(x) }")
        return {}
    if page.stem in ("README", "in-place", "tutorial", "writing-ops"):
        return {"x": x}

    lib = opgraft.load(EXAMPLES / "gamma.cu")
    shutil.copy(EXAMPLES / "gamma.cu", "gamma.cu")
    shutil.copy(lib.path, "libgamma.so")
    shutil.copytree(EXAMPLES, "examples")
    model = Lambda(lambda x: functional.interpolate(Warp.apply(my_gamma(x)), scale_factor=2.0))
    exported = Lambda(
        lambda x: functional.interpolate(
            lib.gamma(x) if page.stem == "serving" else x, scale_factor=2.0
        )
    )
    torch.onnx.export(
        exported, (x,), "model.onnx", input_names=["x"], dynamic_axes={"x": [2, 3]}, dynamo=False
    )
    return {"x": x, "model": model, "lib": lib, "my_gamma": my_gamma, "Warp": Warp}


SLOW_PAGES = {
    "detectors.md",
    "diagnosing.md",
    "from-torch.md",
    "gradients.md",
    "aten-plugins.md",
    "in-place.md",
    "installing.md",
    "point-clouds.md",
    "tutorial.md",
    "your-model.md",
}


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES or page == PAGES[0]))
        for page in filter(runnable, PAGES)
    ],
    ids=lambda x: str(x.relative_to(ROOT)),
)
def test_snippets(cli, tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {"__name__": __name__, "opgraft": opgraft, "torch": torch, **given(page)}
    for language, code in runnable(page):
        if file := re.match(r"(?://|#) (\w+\.\w+)\n", code):
            (tmp_path / file[1]).write_text(code)
        elif language == "python":
            exec(compile(code, str(page), "exec"), names)
        elif language == "cmake":
            (tmp_path / "CMakeLists.txt").write_text(
                f"cmake_minimum_required(VERSION 3.24)\nproject(p CXX)\n{code}"
            )
            subprocess.run(["cmake", "-B", "b", f"-Dopgraft_DIR={opgraft.cmake_dir()}"], check=True)
            subprocess.run(["cmake", "--build", "b"], check=True)
        else:
            assert language == "sh"
            for line in code.replace("\\\n", "").splitlines():
                program, *words = shlex.split(line, comments=True)
                status, result, error = cli(*words)
                assert (program, status) == ("opgraft", 0), (line, result, error)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: str(x.relative_to(ROOT)))
def test_links(page):
    prose = re.sub("`.*?`", "", BLOCK.sub("", page.read_text()))
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_generated_files_are_current():
    for path, make in runpy.run_path(ROOT / "docs/generate.py")["FILES"].items():
        assert path.read_text() == make(), "run docs/generate.py"
