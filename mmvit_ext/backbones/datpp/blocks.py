"""Where DAT++'s arithmetic departs from DAT's."""

from torch import Tensor, nn

from ...layers.basic import Conv, Linear, TransformerBlock
from ...layers.deformable_attention import DeformableAttention
from ...ops.deformable import Axis
from ...ops.linear import gelu_linear


class CornerDeformableAttention(DeformableAttention):
    """Queries run from corner to corner, and the key grid is off centre, as trained.

    The released code divides by zero along an axis with one key or one query. Here that key or
    query sits at the centre.
    """

    def query_axis(self, cells: int) -> Axis:
        return Axis(-1, 2 / (cells - 1)) if cells > 1 else Axis(0, 0)

    def key_span(self, keys: int) -> int:
        return max(1, keys - 1)


class ConvMlp(nn.Module):
    """An MLP with a residual depthwise convolution before its GELU."""

    def __init__(self, width: int) -> None:
        super().__init__()
        wide = 4 * width
        self.fc1, self.fc2 = Linear(width, wide), Linear(wide, width)
        self.conv = Conv(wide, wide, 3, padding=1, groups=wide)

    def forward(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        return gelu_linear(self.conv(x).add_(x), self.fc2.weight, self.fc2.bias)


class LocalPerceptionBlock(TransformerBlock):
    """A transformer block behind a residual depthwise convolution."""

    def __init__(self, width: int, attn: nn.Module, drop_rate: float) -> None:
        super().__init__(width, attn, ConvMlp(width), drop_rate)
        self.lpu = Conv(width, width, 3, padding=1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x + self.lpu(x))
