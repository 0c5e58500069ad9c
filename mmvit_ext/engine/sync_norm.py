"""Synchronised BatchNorm for CPU ranks, where DDP refuses torch's own."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from ..ops.precision import at_least_float32


def _sum_over_ranks(*rows: Tensor) -> Tensor:
    total = torch.stack(rows).double()
    dist.all_reduce(total)
    return total


class _Normalise(torch.autograd.Function):
    """(x − mean) / std on [B, C, N], where the statistics are those of all ranks' x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mean: Tensor, inverse_std: Tensor, count: float) -> Any:
        out = (x - mean[:, None]).mul_(inverse_std[:, None])
        ctx.save_for_backward(out, inverse_std)
        ctx.count = count
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        out, inverse_std = ctx.saved_tensors
        sums = _sum_over_ranks(grad.sum((0, 2)), (grad * out).sum((0, 2)))
        shift, slope = (sums / ctx.count).to(out.dtype)[..., None]
        return (grad - shift).addcmul_(out, slope, value=-1).mul_(inverse_std[:, None]), *[None] * 3


class CpuSyncBatchNorm(_BatchNorm):
    """Computes what `nn.SyncBatchNorm` does, so a recipe is the same on CPUs as on GPUs."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        x = at_least_float32(input).reshape(*input.shape[:2], -1)
        with torch.no_grad():
            var, mean = (t.double() for t in torch.var_mean(x, (0, 2), correction=0))
            mine = torch.full_like(mean, x.shape[0] * x.shape[2])
            counts, first, second = _sum_over_ranks(mine, mine * mean, mine * (var + mean**2))
            mean, count = first / counts, counts[0].item()
            var = (second / counts - mean**2).clamp_min(0)
            self._track(mean, var * count / max(1, count - 1))
        out = _Normalise.apply(x, mean.to(x.dtype), (var + self.eps).rsqrt().to(x.dtype), count)
        out = (
            torch.addcmul(self.bias[:, None], out, self.weight[:, None])
            if self.affine
            else out.clone()
        )
        return out.view(input.shape).to(input.dtype)

    def _track(self, mean: Tensor, var: Tensor) -> None:
        if (
            self.running_mean is None
            or self.running_var is None
            or self.num_batches_tracked is None
        ):
            return
        self.num_batches_tracked += 1
        rate = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), rate)
        self.running_var.lerp_(var.to(self.running_var.dtype), rate)


def sync_on_cpu(model: nn.Module) -> None:
    """Replace each `nn.SyncBatchNorm` in place, keeping its tensors and mode."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.SyncBatchNorm):
                twin = CpuSyncBatchNorm(child.num_features)
                vars(twin).update(vars(child))
                setattr(parent, name, twin)


def norm_sharers(model: nn.Module, processes: int) -> int | None:
    """How many processes pool the statistics of the BatchNorms that `model` trains, if any."""
    mode = model.training
    trained = [m for m in model.train().modules() if isinstance(m, _BatchNorm) and m.training]
    model.train(mode)
    if not trained:
        return None
    return (
        processes if all(isinstance(m, nn.SyncBatchNorm | CpuSyncBatchNorm) for m in trained) else 1
    )
