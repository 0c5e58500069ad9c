"""ViG's neighbour search and aggregation, a tile of nodes at a time."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .linear import linear
from .precision import at_least_float32, no_autocast
from .tiling import even_slices, tile_elements


@torch.no_grad()
def nearest_neighbours(
    nodes: Tensor,
    candidates: Tensor,
    k: int,
    dilation: int = 1,
    position: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Ranks 0, d, 2d, ... of ‖û − v̂‖² − 2·a·b, for unit-length û and v̂, in at least float32.

    That order is the order of û·v̂ + a·b − ‖v̂‖²/2, which is one product of joined features. With
    too few candidates the dilation shrinks first, and then k.

    Args:
        nodes: [B, N, C].
        candidates: [B, M, C].
        position: the factors a, [N, rank], and b, [M, rank].

    Returns:
        [B, N, k] indices into the B · M candidates of the whole batch.
    """
    (batch, count, _), choices = nodes.shape, candidates.shape[1]
    dilation, k = max(1, min(dilation, choices // k)), min(k, choices)
    found = nodes.new_empty(batch, count, k, dtype=torch.long)
    with no_autocast(nodes):
        u, v = (F.normalize(at_least_float32(x), dim=-1) for x in (nodes, candidates))
        offset = v.square().sum(-1) / -2  # constant, but for a candidate of length zero
        if position:
            u = torch.cat([u, position[0].to(u.dtype).expand(batch, -1, -1)], -1)
            v = torch.cat([v, position[1].to(v.dtype).expand(batch, -1, -1)], -1)
        most = 2 * tile_elements(u) // choices
        for images, rows in product(even_slices(batch, most // count), even_slices(count, most)):
            if (i := images.start) + 1 == images.stop:
                scores = linear(u[images, rows], v[i], offset[i])
            else:
                scores = torch.baddbmm(offset[images, None], u[images, rows], v[images].mT)
            ranked = scores.topk((k - 1) * dilation + 1, sorted=dilation > 1).indices
            found[images, rows] = ranked[..., ::dilation]
    return found.add_(torch.arange(batch, device=found.device)[:, None, None] * choices)


def gather_neighbours(candidates: Tensor, neighbours: Tensor) -> Tensor:
    """[..., C] and [..., k] indices into its rows, to [..., k, C]."""
    rows = candidates.flatten(0, -2).index_select(0, neighbours.flatten())
    return rows.view(*neighbours.shape, -1)


def neighbour_max(candidates: Tensor, neighbours: Tensor) -> Tensor:
    """`gather_neighbours(...).amax(-2)`, without ever holding the gathered tensor."""
    out = _NeighbourMax.apply(candidates.flatten(0, -2), neighbours.flatten(0, -2))
    return out.view(*neighbours.shape[:-1], -1)


def _gathered(candidates: Tensor, neighbours: Tensor) -> Iterator[tuple[slice, Tensor]]:
    most = tile_elements(candidates) // 2 // (neighbours.shape[1] * candidates.shape[1])
    for part in even_slices(len(neighbours), most):
        yield part, gather_neighbours(candidates, neighbours[part])


class _NeighbourMax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, candidates: Tensor, neighbours: Tensor) -> Any:
        out = candidates.new_empty(len(neighbours), candidates.shape[1])
        for part, rows in _gathered(candidates, neighbours):
            torch.amax(rows, 1, out=out[part])
        ctx.save_for_backward(candidates, neighbours)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        candidates, neighbours = ctx.saved_tensors
        grad = at_least_float32(grad)
        total = grad.new_zeros(candidates.shape)
        for part, rows in _gathered(candidates, neighbours):
            winners = rows.eq_(rows.amax(1, keepdim=True)).to(grad.dtype)
            share = grad[part, None] / winners.sum(1, keepdim=True)  # ties share equally
            total.index_add_(0, neighbours[part].flatten(), winners.mul_(share).flatten(0, 1))
        return total, None
