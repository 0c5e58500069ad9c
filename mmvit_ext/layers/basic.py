"""Small channels-last building blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.linear import linear, mlp


class Linear(nn.Linear):
    """`nn.Linear` on the tuned operator."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Conv(nn.Conv2d):
    """`nn.Conv2d` on [B, H, W, C] maps."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class PatchConv(Conv):
    """Embeds non-overlapping patches; zeros at the bottom and right complete the last ones."""

    def __init__(self, in_channels: int, out_channels: int, size: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, size, size, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        bottom, right = (-side % self.stride[0] for side in x.shape[1:3])
        return super().forward(F.pad(x, (0, 0, 0, right, 0, bottom)) if bottom or right else x)


class Mlp(nn.Module):
    """Linear to four times the width, GELU, and linear back."""

    def __init__(self, width: int, approximate: str = "none") -> None:
        super().__init__()
        self.fc1, self.fc2 = Linear(width, 4 * width), Linear(4 * width, width)
        self.approximate = approximate

    def forward(self, x: Tensor) -> Tensor:
        fc1, fc2 = self.fc1, self.fc2
        return mlp(x, fc1.weight, fc1.bias, fc2.weight, fc2.bias, self.approximate)


class Residual(nn.Module):
    """Adds a branch to the stream; in training, drops it for each sample at the given rate."""

    def __init__(self, drop_rate: float) -> None:
        super().__init__()
        self.drop_rate = drop_rate

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        if not (self.training and self.drop_rate):
            return x + branch
        keep = 1 - self.drop_rate
        kept = x.new_empty(x.shape[0], *[1] * (x.ndim - 1)).bernoulli_(keep)
        return torch.addcmul(x, branch, kept / keep)

    def extra_repr(self) -> str:
        return f"drop_rate={self.drop_rate:.3f}"


class TransformerBlock(nn.Module):
    """x + attention(LN x), then x + MLP(LN x)."""

    def __init__(
        self, width: int, attn: nn.Module, mlp: nn.Module, drop_rate: float, eps: float = 1e-5
    ) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, eps), attn
        self.norm2, self.mlp = nn.LayerNorm(width, eps), mlp
        self.residual = Residual(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        x = self.residual(x, self.attn(self.norm1(x)))
        return self.residual(x, self.mlp(self.norm2(x)))
