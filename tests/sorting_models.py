"""Models that sort and scatter, as those for point clouds do."""

import torch


class Pooling(torch.nn.Module):
    """Pools points into the cells that they occupy, as a dynamic voxel encoder does."""

    def forward(self, points, codes):
        cells, inverse, counts = torch.unique(codes, return_inverse=True, return_counts=True)
        index = inverse[:, None].expand_as(points)
        empty = points.new_zeros(cells.shape[0], points.shape[1])
        means = empty.scatter_reduce(0, index, points, "mean", include_self=False)
        return empty.scatter_reduce(0, index, points - means[inverse], "amax"), cells, counts


class Ranking(torch.nn.Module):
    def forward(self, points, codes):
        order = codes.argsort(stable=True)
        sums = torch.zeros_like(points[:8]).index_add_(0, codes % 8, points, alpha=0.5)
        histogram = codes.new_zeros(8).scatter_add(0, codes % 8, torch.ones_like(codes))
        return points[order], sums, histogram, points[:, 0].sort().values, points[:, 1].topk(5)[0]


def cloud(count, device="cpu"):
    """The codes are too large for fp32 to tell apart."""
    return torch.randn(count, 4).to(device), (2**29 + torch.randint(count // 3, (count,))).to(
        device
    )
