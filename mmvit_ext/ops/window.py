"""Attention within P×P groups of a map, with a learned relative bias."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .attention import attention_gradients, split_heads
from .precision import at_least_float32, no_autocast
from .tiling import ceil_div, even_slices, tile_elements


def relative_bias(table: Tensor) -> Tensor:
    """[heads, 2P−1, 2P−1], indexed by key minus query, to [heads, P², P²]."""
    size = (table.shape[-1] + 1) // 2
    steps = torch.arange(size, device=table.device)
    delta = steps - steps[:, None] + size - 1
    bias = table[:, delta[:, None, :, None], delta[None, :, None, :]]
    return bias.reshape(-1, size * size, size * size)


class Partition:
    """Cuts an H×W map into groups of P×P tokens, padding it as needed, and joins them again.

    Windows are contiguous, and with `shift` their edges lie at shift, shift + P, and so on. That
    equals Swin's roll-and-mask form, and leaves padding as the only thing to mask. With `grid`,
    a group's members are spread evenly over the whole padded map.
    """

    def __init__(self, height: int, width: int, size: int, shift: int = 0, grid: bool = False):
        self.height, self.width, self.size, self.grid = height, width, size, grid
        self.lead = -shift % size
        self.rows = ceil_div(self.lead + height, size)
        self.cols = ceil_div(self.lead + width, size)
        right = self.cols * size - width - self.lead
        bottom = self.rows * size - height - self.lead
        self.padding = (0, 0, self.lead, right, self.lead, bottom)

    def split(self, x: Tensor) -> Tensor:
        """[B, H, W, C] to [B · groups, P², C]."""
        if any(self.padding):
            x = F.pad(x, self.padding)
        size, channels = self.size, x.shape[-1]
        if self.grid:
            x = x.reshape(-1, size, self.rows, size, self.cols, channels).permute(0, 2, 4, 1, 3, 5)
        else:
            x = x.reshape(-1, self.rows, size, self.cols, size, channels).transpose(2, 3)
        return x.reshape(-1, size * size, channels)

    def join(self, x: Tensor) -> Tensor:
        """The inverse of `split`."""
        size, channels = self.size, x.shape[-1]
        x = x.reshape(-1, self.rows, self.cols, size, size, channels)
        x = x.permute(0, 3, 1, 4, 2, 5) if self.grid else x.transpose(2, 3)
        x = x.reshape(-1, self.rows * size, self.cols * size, channels)
        return x[:, self.lead : self.lead + self.height, self.lead : self.lead + self.width]

    def key_mask(self, x: Tensor) -> Tensor | None:
        """[B · groups, P²]: true for the real tokens of map `x`. None where all are real."""
        if not any(self.padding):
            return None
        return self.split(torch.ones_like(x[..., :1], dtype=torch.bool))[..., 0]


def window_attention(qkv: Tensor, bias: Tensor, key_mask: Tensor | None, scale: float) -> Tensor:
    """softmax(scale · q·k + bias) · v within each group.

    Args:
        qkv: [groups, N, 3C]; q, k and v in thirds, with heads contiguous in each.
        bias: [heads, N, N].
        key_mask: [groups, N], false for keys to ignore, or None.

    Returns:
        [groups, N, C].
    """
    return _WindowAttention.apply(qkv, bias, key_mask, scale)


def _masked(bias: Tensor, key_mask: Tensor | None, part: slice) -> Tensor:
    if key_mask is None:
        return bias[None]
    return bias + key_mask[part, None, None].to(bias.dtype).log()


class _WindowAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor, key_mask: Tensor | None, scale: float) -> Any:
        ctx.save_for_backward(qkv, bias, key_mask)
        ctx.scale = scale
        groups, heads = qkv.shape[0], bias.shape[0]
        out = qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)
        bias = bias.detach().to(qkv.dtype).contiguous()
        with no_autocast(qkv):
            for part in even_slices(groups, tile_elements(qkv) // bias.numel()):
                q, k, v = split_heads(qkv[part].detach(), 3, heads)
                mask = _masked(bias, key_mask, part)
                attended = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
                split_heads(out[part], 1, heads)[0].copy_(attended)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        qkv, bias, key_mask = ctx.saved_tensors
        bias, heads = at_least_float32(bias), bias.shape[0]
        grad_qkv, grad_bias = qkv.new_empty(qkv.shape), torch.zeros_like(bias)
        with no_autocast(qkv):
            for part in even_slices(qkv.shape[0], tile_elements(qkv) // 4 // bias.numel()):
                q, k, v = split_heads(qkv[part], 3, heads)
                mask, grad_out = _masked(bias, key_mask, part), split_heads(grad[part], 1, heads)[0]
                *grads, grad_scores = attention_gradients(q, k, v, mask, grad_out, ctx.scale)
                for target, source in zip(
                    split_heads(grad_qkv[part], 3, heads), grads, strict=True
                ):
                    target.copy_(source)
                grad_bias += grad_scores.sum(0)
        return grad_qkv, grad_bias, None, None
