"""GELU, and a way not to keep its result for the backward pass."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

# ½(1 + tanh u) = sigmoid 2u, and 2u = x · (_LINEAR + _CUBIC · x²).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715
_CHUNK = 1 << 17  # several passes run over each, so it should fit the nearest caches
_LEAST_RECOMPUTED = 1 << 19  # elements; below this the bookkeeping costs more than it saves


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """`F.gelu`. On a CPU the tanh form goes through sigmoid, which is several times faster."""
    fast = approximate == "tanh" and x.device.type == "cpu" and x.dtype == torch.float32
    if not fast or x.numel() < _CHUNK // 4:
        return F.gelu(x, approximate=approximate)
    return _TanhGelu.apply(x.contiguous())


def _chunks(*tensors: Tensor) -> Any:
    return zip(*(x.view(-1).split(_CHUNK) for x in tensors), strict=True)


def _gate(x: Tensor, out: Tensor | None = None) -> Tensor:
    return torch.addcmul(x.new_tensor(_LINEAR), x, x, value=_CUBIC, out=out).mul_(x).sigmoid_()


class _TanhGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Any:
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        for part, result in _chunks(x, out):
            _gate(part, result).mul_(part)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        for part, incoming, result in _chunks(x, grad.contiguous(), out):
            gate = _gate(part)
            torch.addcmul(x.new_tensor(_LINEAR), part, part, value=3 * _CUBIC, out=result).mul_(
                part
            )
            # gate + x · d(2u)/dx · gate · (1 − gate)
            result.addcmul_(result, gate, value=-1).add_(1).mul_(gate).mul_(incoming)
        return out


def recomputed(function: Callable[..., Tensor], x: Tensor, *more: Any) -> Tensor:
    """`function(x, *more)`, keeping only its arguments for the backward pass.

    For cheap steps that end in one product. Recomputation stops as soon as that product has its
    inputs, so the product itself runs once.
    """
    if not x.requires_grad or x.numel() < _LEAST_RECOMPUTED:
        return function(x, *more)
    return checkpoint(function, x, *more, use_reentrant=False, preserve_rng_state=False)
