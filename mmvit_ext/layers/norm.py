"""BatchNorm on [B, H, W, C] maps.

The layers are torch's own classes, called through these functions, so that they can be turned
into SyncBN and back. Nothing folded is cached, so nothing can go stale.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import require
from ..ops.activation import gelu as activate
from ..ops.activation import recomputed
from .basic import Conv

_KINDS = {"BN": nn.BatchNorm2d, "SyncBN": nn.SyncBatchNorm}


def norm_class(norm_cfg: dict[str, Any] | None) -> Any:
    """The class for mmengine's `dict(type="BN")` or `dict(type="SyncBN")`."""
    cfg = {"requires_grad": True, **(norm_cfg or {"type": "BN"})}
    accepted = [{"type": kind, "requires_grad": True} for kind in _KINDS]
    require(cfg in accepted, "norm_cfg", norm_cfg, "dict(type='BN') or dict(type='SyncBN')")
    return _KINDS[str(cfg["type"])]


def batch_norm(norm: Any, x: Tensor) -> Tensor:
    """A lone value has no statistics, so it is normalised with the running ones."""
    x = x.permute(0, 3, 1, 2)
    shared = "Sync" in type(norm).__name__ and dist.is_initialized() and dist.get_world_size() > 1
    if x.numel() == x.shape[1] and not shared:
        x = F.batch_norm(
            x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps
        )
    else:
        x = norm(x)
    return x.permute(0, 2, 3, 1)


def fixed_affine(norm: Any) -> tuple[Tensor, Tensor]:
    """The gain and shift that a BatchNorm in eval mode applies."""
    gain = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return gain, norm.bias - norm.running_mean * gain


class ConvNorm(nn.Module):
    """A convolution and BatchNorm, folded into one whenever the statistics are fixed."""

    def __init__(self, conv: Conv, norm: _BatchNorm) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    def forward(self, x: Tensor, gelu: str | None = None, before: Any = None) -> Tensor:
        """`gelu` (a form of it) or `before` (a BatchNorm, for a dense 1×1) is applied first."""
        if before is not None and before.training:
            x, before = batch_norm(before, x), None
        weight, bias = self.folded(before)
        if gelu is None:
            x = self.conv.convolve(x, weight, bias)
        else:
            x = recomputed(lambda x: self.conv.convolve(activate(x, gelu), weight, bias), x)
        return batch_norm(self.norm, x) if self.norm.training else x

    def folded(self, before: Any = None) -> tuple[Tensor, Tensor | None]:
        """The weight and bias, with `before` and, if it is fixed, this layer's norm folded in."""
        weight, bias = self.conv.weight, self.conv.bias
        if before is not None:
            gain, shift = fixed_affine(before)
            carried = (weight[..., 0, 0] * shift).sum(1)
            weight, bias = weight * gain[:, None, None], carried if bias is None else bias + carried
        if self.norm.training:
            return weight, bias
        gain, shift = fixed_affine(self.norm)
        shift = shift if bias is None else torch.addcmul(shift, bias, gain)
        return weight * gain[:, None, None, None], shift


class StatisticsUntouched:
    """While a checkpointed block runs again, its BatchNorms update copies of their buffers.

    A class, since a retained graph enters the same context once for each backward pass.
    """

    def __init__(self, module: nn.Module) -> None:
        self.norms = [m for m in module.modules() if isinstance(m, _BatchNorm) and m.training]

    def __enter__(self) -> None:
        self.originals = [(m, name, b) for m in self.norms for name, b in m.named_buffers()]
        for norm, name, buffer in self.originals:
            setattr(norm, name, buffer.clone())

    def __exit__(self, *error: object) -> None:
        for norm, name, buffer in self.originals:
            setattr(norm, name, buffer)
