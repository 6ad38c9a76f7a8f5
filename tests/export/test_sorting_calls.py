"""The calls of PyTorch and of torch_scatter that the sorting and reducing ops replace."""

import itertools
import math

import pytest
import torch
from sorting_models import Pooling, Ranking, cloud
from support import Lambda, op_types, plain_session, run_session
from torch.export import Dim

import opgraft

X, SOURCE = torch.randn(4, 3), torch.randn(6, 3)
INDEX = torch.tensor([3, 0, 3, 1, 3, 0])
WHOLE = INDEX[:, None].expand(6, 3)


def grafted(function, **options):
    model = opgraft.graft(Lambda(function), X, **options)
    return model, [each.grafted for each in model.graft_report]


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sort(x, 0, True),
        lambda x: x.argsort(stable=True, dim=0),
        lambda x: (x > 0).sort(stable=True),
        torch.msort,
        lambda x: x.topk(k=2, largest=False),
        lambda x: torch.unique(x.round(), return_counts=True),
        lambda x: x.round().unique(dim=1, return_inverse=True),
        lambda x: x.scatter_add(0, WHOLE[:2, :1], SOURCE),
        lambda x: torch.scatter_reduce(x, 0, WHOLE, SOURCE, "mean", include_self=False),
        lambda x: (y := x + 1, y.scatter_reduce_(0, WHOLE, SOURCE, reduce="amin"))[0],
        lambda x: x.T.index_add(-1, INDEX.int(), SOURCE.T, alpha=2),
        lambda x: x.clone().index_reduce_(0, INDEX, SOURCE, "prod", include_self=False),
    ],
)
def test_a_replaced_call_keeps_its_results(function):
    model, decisions = grafted(function, ops="all")
    assert decisions == [True]
    torch.testing.assert_close(model(X), function(X))
    assert grafted(function)[1] == [False]


def test_tensorrt_keeps_the_calls_that_it_gets_right():
    def function(x):
        return x.topk(2), x.sort(), x.long().topk(2), x.repeat(1, 1300).sort(), x.double().unique()

    assert grafted(function, target="tensorrt")[1] == [False, False, True, True, False]


def test_pytorch_still_refuses_a_source_of_the_wrong_shape():
    with pytest.raises(RuntimeError):
        grafted(lambda x: x.index_add(0, INDEX, SOURCE[:, :1]), ops="all")


def scatter_by_loop(reduce, src, index, dim, out, dim_size):
    """What torch_scatter's kernels compute, for an index with one axis."""
    src = src.movedim(dim, 0)
    size = int(index.max()) + 1 if dim_size is None else dim_size
    y = src.new_full((size, *src.shape[1:]), int(reduce == "mul"))
    at = torch.full(y.shape, len(src))
    for cell, column in itertools.product(range(size), range(src.shape[1])):
        rows = [row for row in range(len(src)) if index[row] == cell]
        terms = src[rows, column]
        if reduce not in ("min", "max"):
            y[cell, column] = (
                getattr(terms, reduce.replace("mul", "prod"))() if rows else y[cell, column]
            )
        elif rows := [row for row in rows if not math.isnan(src[row, column])]:
            at[cell, column] = {"min": min, "max": max}[reduce](
                rows, key=lambda row: src[row, column]
            )
            y[cell, column] = src[at[cell, column], column]
    return (
        (y.movedim(0, dim), at.movedim(0, dim)) if reduce in ("min", "max") else y.movedim(0, dim)
    )


@pytest.fixture
def torch_scatter():
    """Operators with torch_scatter's schemas, since its package must be compiled."""
    library = torch.library.Library("torch_scatter", "DEF")

    def define(name, reduce, parameters, function):
        results = "(Tensor, Tensor)" if reduce in ("min", "max") else "Tensor"
        library.define(f"{name}(Tensor src, Tensor index, {parameters}) -> {results}")
        library.impl(name, lambda *args: function(reduce, *args), "CPU")

    def by_indptr(reduce, src, indptr, out):
        index = torch.bucketize(torch.arange(len(src)), indptr, right=True) - 1
        return scatter_by_loop(reduce, src, index, 0, out, len(indptr) - 1)

    def by_sorted_index(reduce, src, index, out, size):
        return scatter_by_loop(reduce, src, index, 0, out, size)

    for reduce in ("mul", "min", "max"):
        define(f"scatter_{reduce}", reduce, "int dim, Tensor? out, int? size", scatter_by_loop)
    for reduce in ("sum", "mean", "min", "max"):
        define(f"segment_{reduce}_csr", reduce, "Tensor? out", by_indptr)
        define(f"segment_{reduce}_coo", reduce, "Tensor? out, int? size", by_sorted_index)
    yield torch.ops.torch_scatter
    library._destroy()


def test_torch_scatters_operators(torch_scatter):
    src, indptr = SOURCE.round(), torch.tensor([1, 3, 3, 5])
    with_nan = src.clone().index_fill_(0, torch.tensor([2]), math.nan)

    def function(_):
        return [
            torch_scatter.scatter_mul(src, INDEX, 0, None, 5),
            torch_scatter.scatter_max(with_nan, INDEX, 0, None, None),
            torch_scatter.scatter_min(src.T.long(), INDEX, -1, None, 6),
            torch_scatter.segment_mean_coo(src, INDEX.sort().values, None, None),
            torch_scatter.segment_sum_csr(src, indptr, None),
            torch_scatter.segment_max_csr(with_nan, indptr, None),
        ]

    model, decisions = grafted(function, target="onnxruntime")
    assert sum(decisions) == 6
    torch.testing.assert_close(model(X), function(X))


def test_a_mean_and_a_unique_of_int32_need_no_library(tmp_path):
    def function(x, src):
        return x.clone().scatter_reduce_(0, WHOLE, src, "mean"), src.int().unique(dim=0)

    removals = opgraft.export(model := Lambda(function), (X, SOURCE), path := tmp_path / "m.onnx")
    assert [each.means for each in removals] == ["rewrite"] * 2
    torch.testing.assert_close(run_session(plain_session(path), X, SOURCE), model(X, SOURCE))


@pytest.mark.slow
def test_an_export_for_tensorrt_8_needs_no_fallback(tmp_path):
    points = {0: Dim("points", min=16, max=100_000)}
    path, shapes = tmp_path / "m.onnx", (points, points)
    removals = opgraft.export(Ranking().eval(), cloud(30), path, shapes, target="tensorrt:8.6")
    assert {each.means for each in removals} == {"bundled op"}
    kinds = op_types(path)
    assert [kinds.count(x) for x in ("sort", "scatter_reduce", "TopK")] == [2, 2, 1]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*no function body")
@pytest.mark.parametrize("graft", [False, True])
def test_unique_and_its_scatters_can_have_a_fixed_size(tmp_path, graft):
    path, model = tmp_path / "m.onnx", Pooling().eval()
    opgraft.export(model, cloud(30), path, graft=graft, fixed_size=True)
    *found, count = run_session(opgraft.session(path), *(args := cloud(30)))
    assert [len(each) for each in found] == [30] * 3
    torch.testing.assert_close([each[:count] for each in found], model(*args))
