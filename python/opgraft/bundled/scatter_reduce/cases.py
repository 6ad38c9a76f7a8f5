"""The workloads on which `opgraft bench` times scatter_reduce and segment_csr."""

import torch
from torch import Tensor

from opgraft.bundled.common.case import Case
from opgraft.bundled.scatter_reduce import scatter_reduce, segment_csr


def scatter_case(reduce: str, rows: int, channels: int, cells: int) -> Case:
    """Pools the rows into cells that are drawn at random."""

    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, ...]:
        x, src = (
            torch.randn(n + extra, channels, dtype=dtype, device=device) for n in (cells, rows)
        )
        return x, torch.randint(len(x), (len(src), 1), device=device), src

    def ours(x: Tensor, index: Tensor, src: Tensor) -> Tensor:
        return scatter_reduce(x, 0, index.expand_as(src), src, reduce)  # type: ignore[no-any-return]

    def peer(x: Tensor, index: Tensor, src: Tensor) -> Tensor:
        return x.scatter_reduce(0, index.expand_as(src), src, reduce)

    def index_add(x: Tensor, index: Tensor, src: Tensor) -> Tensor:
        return x.index_add(0, index[:, 0], src)

    return Case(
        f"{reduce} of {rows}x{channels} into {cells}",
        scatter_reduce,
        make_inputs,
        peer,
        ours=ours,
        gpu_peers=lambda sets: {"index_add": index_add} if reduce == "sum" else {},
    )


def segment_case(reduce: str, rows: int, channels: int, segments: int) -> Case:
    """No segment is empty, since PyTorch gives those another value."""

    def make_inputs(dtype: torch.dtype, device: str, extra: int) -> tuple[Tensor, ...]:
        src = torch.randn(rows + extra, channels, dtype=dtype, device=device)
        cuts = torch.randperm(len(src) - 1, device=device)[: segments - 1].sort().values + 1
        return src, torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), len(src))])

    def peer(src: Tensor, indptr: Tensor, reduce: str) -> Tensor:
        return torch.segment_reduce(src, reduce, offsets=indptr, unsafe=True)

    name = f"{reduce} of {rows}x{channels} into {segments}"
    return Case(name, segment_csr, make_inputs, peer, {"reduce": reduce}, peer_is_compilable=False)


CASES = [
    scatter_case("sum", 200_000, 1, 50_000),
    scatter_case("mean", 300_000, 5, 80_000),
    scatter_case("sum", 100_000, 32, 30_000),
    scatter_case("amax", 200_000, 64, 20_000),
    scatter_case("sum", 300_000, 128, 100_000),
    scatter_case("mean", 100_000, 256, 16),
    segment_case("mean", 300_000, 3, 100_000),
    segment_case("max", 200_000, 64, 60_000),
    segment_case("sum", 100_000, 512, 30_000),
    segment_case("mean", 300_000, 32, 8),
]
