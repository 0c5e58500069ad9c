"""Four strides from single-scale maps, after ViTDet (Li et al., ECCV 2022)."""

from collections.abc import Iterable

import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.tiling import ceil_div
from .basic import Linear, named


class _Doubling(nn.Module):
    """A 2×2 transposed convolution of stride 2 that halves the width."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj = Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        batch, height, width, _ = x.shape
        x = self.proj(x).unflatten(3, (2, 2, -1)).transpose(2, 3)
        return x.reshape(batch, 2 * height, 2 * width, -1)


class Pyramid(nn.Module):
    """Resamples stride-16 maps to strides 4, 8, 16 and 32. Only the given levels get weights."""

    def __init__(self, width: int, levels: Iterable[int]) -> None:
        super().__init__()
        self.widths = (width // 4, width // 2, width, width)
        self.levels = nn.ModuleDict()
        if 0 in levels:
            self.levels["0"] = named(
                first=_Doubling(width),
                norm=nn.LayerNorm(width // 2),
                act=nn.GELU(),
                second=_Doubling(width // 2),
            )
        if 1 in levels:
            self.levels["1"] = _Doubling(width)

    def forward(self, x: Tensor, level: int, image_size: tuple[int, int]) -> Tensor:
        """The map of `level`, cropped to ⌈side / stride⌉ cells."""
        if level < 2:
            x = self.levels[str(level)](x)
        elif level == 3:
            x = F.max_pool2d(x.permute(0, 3, 1, 2), 2, ceil_mode=True).permute(0, 2, 3, 1)
        height, width = (ceil_div(side, 4 << level) for side in image_size)
        return x[:, :height, :width]
