"""The sorting and reducing ops in real engines, in place of what TensorRT lacks or misreads."""

import numpy as np
import pytest
import torch
from sorting_graphs import GRAPHS, model_and_feeds
from sorting_models import Pooling, Ranking, cloud
from support import engine_of, plain_session
from torch.export import Dim

from opgraft import ops
from opgraft.pytorch.engine_module import EngineModule
from opgraft.runtimes import ort
from opgraft.runtimes.trt.build import BuildOptions, build_engine
from opgraft.runtimes.trt.profile import ShapeRange

pytestmark = pytest.mark.tensorrt
POINTS = ({0: Dim("points", min=16, max=300_000)},) * 2


@pytest.mark.parametrize("name", GRAPHS)
def test_standard_nodes(tmp_path, name):
    path, feeds = model_and_feeds(tmp_path, name)
    profile = (
        {key: ShapeRange((1,), x.shape, x.shape) for key, x in feeds.items()}
        if "[N]" in GRAPHS[name][1]
        else {}
    )
    built = build_engine(path, profile, BuildOptions(optimization_level=0, embed=False))
    found = EngineModule(built.plan)(*(torch.from_numpy(x).cuda() for x in feeds.values()))
    np.testing.assert_allclose(found.cpu(), ort.run(plain_session(path), feeds)[0], 1e-5, 1e-6)


@pytest.mark.parametrize("kind", [Ranking, Pooling])
def test_a_model_compiles_without_a_fallback(kind):
    model = kind().eval()
    engine = engine_of(model, cloud(30, "cuda"), POINTS, check_sizes=False)
    assert "bundled op" in {each.means for each in engine.removals}
    for count in (50_000, 16, 5000):
        args = cloud(count, "cuda")
        torch.testing.assert_close(engine(*args), model(*args), rtol=1e-3, atol=1e-3)


def test_all_ops_in_one_cuda_graph_over_a_wide_profile():
    """The workspace must serve every size, though the algorithms change with it."""

    def function(points, codes):
        _, inverse, counts, count = ops.unique(codes, True, True, True, padded=True)
        index = inverse[:, None].expand_as(points)
        pooled = ops.scatter_reduce(points, 0, index, points, "amax", include_self=False)
        ordered = points[ops.sort(codes).indices]
        means = ops.segment_csr(ordered, ops.topk(inverse, 16, largest=False).values, reduce="mean")
        return pooled, means, counts, count[None]

    def inputs(count):
        return torch.randn(count, 32, device="cuda").half(), cloud(count, "cuda")[1]

    engine = engine_of(function, inputs(30), POINTS, cuda_graphs=True, check_sizes=False)
    for count in (300_000, 16, 60_000, 4096, 300_000, 300_000):
        args = inputs(count)
        torch.testing.assert_close(engine(*args), function(*args))
