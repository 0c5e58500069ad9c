"""The equations, written to be read. The tuned operators are tested against these."""

import torch
import torch.nn.functional as F


def attend(q, k, v, bias):
    """[B, queries, C], [B, keys, C] and [B or 1, heads, queries, keys] to [B, queries, C]."""
    q, k, v = (x.unflatten(-1, (bias.shape[1], -1)).transpose(1, 2) for x in (q, k, v))
    weights = (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1)
    return (weights @ v).transpose(1, 2).flatten(2)


def window_attention(qkv, table, shift=0, grid=False):
    """Dense attention over a [B, H, W, 3C] map, in which only members of one group may meet."""
    _, height, width, _ = qkv.shape
    size = (table.shape[-1] + 1) // 2

    def locate(side):
        """Each cell's group along an axis, and its place in that group."""
        cells = torch.arange(side, device=qkv.device)
        if grid:
            spacing = -(-side // size)
            return cells % spacing, cells // spacing
        return (cells - shift) // size, (cells - shift) % size

    group_y, place_y = (x.repeat_interleave(width) for x in locate(height))
    group_x, place_x = (x.repeat(height) for x in locate(width))
    together = (group_y == group_y[:, None]) & (group_x == group_x[:, None])
    bias = table[:, place_y - place_y[:, None] + size - 1, place_x - place_x[:, None] + size - 1]
    out = attend(*qkv.flatten(1, 2).chunk(3, -1), bias.masked_fill(~together, -torch.inf)[None])
    return out.unflatten(1, (height, width))


def deformable_attention(q, k, v, positions, table, axes):
    """Samples the table at every query's displacement from every key."""
    batch, height, width, _ = q.shape
    groups = positions.shape[1]
    y, x = (
        start + step * torch.arange(side, dtype=q.dtype, device=q.device)
        for (start, step), side in zip(axes, (height, width), strict=True)
    )
    queries = torch.cartesian_prod(y, x)
    displacement = (queries[:, None] - positions.flatten(0, 1)[:, None]) / 2
    tables = table.unflatten(0, (groups, -1)).repeat(batch, 1, 1, 1)
    bias = F.grid_sample(tables, displacement.flip(-1), align_corners=True)
    bias = bias.reshape(batch, table.shape[0], height * width, -1)
    return attend(q.flatten(1, 2), k, v, bias).view(q.shape)
