"""Neighbourhood attention with no compiled dependency.

Each query sees the P×P keys around it, and at a border that window slides inward. A P×P tile of
queries reaches (2P−1)² keys, so each tile is one fused attention call whose bias hides the keys
outside a query's own window. Only border tiles differ, so there are at most 4×4 biases.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .attention import attention_gradients, split_heads
from .precision import at_least_float32, no_autocast
from .tiling import ceil_div, even_slices, tile_elements
from .window import Partition

_KINDS = 4  # along an axis: the first tile, all inner ones, and each of the last two


class _AxisPlan(NamedTuple):
    keys: Tensor  # [tiles, reach]: the cells that each tile sees
    kind: Tensor  # [tiles]
    entries: Tensor  # [kinds, P, reach]: the table's index, or 2P−1 outside the query's window


def _plan_axis(cells: int, size: int, device: torch.device) -> _AxisPlan:
    tiles, reach, half = ceil_div(cells, size), min(cells, 2 * size - 1), size // 2
    tile = torch.arange(tiles, device=device)
    keys = (tile * size - half).clamp(0, cells - reach)[:, None] + torch.arange(
        reach, device=device
    )
    queries = (tile[:, None] * size + torch.arange(size, device=device)).clamp_max(cells - 1)
    into_window = keys[:, None] - (queries - half).clamp(0, cells - size)[..., None]
    entries = keys[:, None] - queries[..., None] + size - 1
    entries = entries.masked_fill((into_window < 0) | (into_window >= size), 2 * size - 1)
    skipped = max(0, tiles - _KINDS)
    kind = torch.maximum(tile.clamp_max(1), tile - skipped)
    return _AxisPlan(keys, kind, torch.cat([entries[:2], entries[2 + skipped :]]))


def neighbourhood_attention(q: Tensor, kv: Tensor, table: Tensor) -> Tensor:
    """softmax(q·k / √d + bias) · v over each query's neighbourhood.

    Args:
        q: [B, H, W, C], with neither side under P.
        kv: [B, H, W, 2C]; k and v in halves, with heads contiguous in each.
        table: [heads, 2P−1, 2P−1] for an odd P, indexed by key minus query.

    Returns:
        [B, H, W, C].
    """
    batch, height, width, _ = q.shape
    heads, size = table.shape[0], (table.shape[-1] + 1) // 2
    y, x = (_plan_axis(cells, size, q.device) for cells in (height, width))
    biases = F.pad(table, (0, 1, 0, 1), value=-torch.inf)
    biases = biases.index_select(2, x.entries.flatten()).index_select(1, y.entries.flatten())
    biases = biases.view(heads, *y.entries.shape, *x.entries.shape).permute(1, 4, 0, 2, 5, 3, 6)
    biases = biases.reshape(len(y.entries) * len(x.entries), heads, size * size, -1)
    kinds = (y.kind[:, None] * len(x.entries) + x.kind).flatten().repeat(batch)
    rows = torch.arange(batch, device=q.device)[:, None, None] * height + y.keys
    keys = rows[:, :, None, :, None] * width + x.keys[:, None]
    tiles = Partition(height, width, size)
    inputs = tiles.split(q), kv.flatten(0, 2), biases, kinds, keys.reshape(len(kinds), -1)
    return tiles.join(_TileAttention.apply(*inputs))


def _gather(
    q: Tensor, kv: Tensor, biases: Tensor, kinds: Tensor, keys: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """For each run of tiles: its slice, and its q, k, v and bias."""
    heads = biases.shape[1]
    for part in even_slices(len(q), tile_elements(q) // 2 // biases[0].numel()):
        seen = kv.index_select(0, keys[part].flatten()).unflatten(0, keys[part].shape)
        k, v = split_heads(seen, 2, heads)
        yield part, split_heads(q[part], 1, heads)[0], k, v, biases.index_select(0, kinds[part])


class _TileAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, biases: Tensor, kinds: Tensor, keys: Tensor
    ) -> Any:
        ctx.save_for_backward(q, kv, biases, kinds, keys)
        out = q.new_empty(q.shape)
        with no_autocast(q):
            for part, *inputs in _gather(q.detach(), kv, biases.to(q.dtype), kinds, keys):
                attended = F.scaled_dot_product_attention(
                    inputs[0], inputs[1], inputs[2], inputs[3]
                )
                split_heads(out[part], 1, biases.shape[1])[0].copy_(attended)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, kv, biases, kinds, keys = ctx.saved_tensors
        biases, heads = at_least_float32(biases), biases.shape[1]
        grad_q, grad_kv = q.new_empty(q.shape), biases.new_zeros(kv.shape)
        grad_biases, scale = torch.zeros_like(biases), (q.shape[-1] // heads) ** -0.5
        with no_autocast(q):
            for part, queries, k, v, bias in _gather(q, kv, biases, kinds, keys):
                grad_out = split_heads(grad[part], 1, heads)[0]
                dq, dk, dv, grad_scores = attention_gradients(queries, k, v, bias, grad_out, scale)
                split_heads(grad_q[part], 1, heads)[0].copy_(dq)
                seen = torch.stack([dk.transpose(1, 2), dv.transpose(1, 2)], 2)
                grad_kv.index_add_(0, keys[part].flatten(), seen.view(-1, kv.shape[1]))
                grad_biases.index_add_(0, kinds[part], grad_scores)
        return grad_q, grad_kv, grad_biases, None, None
