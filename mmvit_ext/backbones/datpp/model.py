"""The DAT++ backbone."""

from torch import nn

from ...layers.basic import Conv, named
from ...registry import MODELS
from ...weights.reading import Tensors
from ..dat.model import DAT
from .blocks import CornerDeformableAttention, LocalPerceptionBlock
from .convert import convert_datpp


@MODELS.register_module()
class DATPlusPlus(DAT):
    """DAT++, exact to the released dense code at any size. Takes `DAT`'s arguments."""

    family = "datpp"
    deformable = CornerDeformableAttention

    def make_stem(self, width: int) -> nn.Module:
        return named(
            conv=Conv(self.in_channels, width // 2, 3, 2, 1),
            norm=nn.LayerNorm(width // 2),
            act=nn.GELU(),
            conv2=Conv(width // 2, width, 3, 2, 1),
            norm2=nn.LayerNorm(width),
        )

    def make_downsample(self, width: int) -> nn.Module:
        return named(conv=Conv(width // 2, width, 3, 2, 1, bias=False), norm=nn.LayerNorm(width))

    def make_block(self, width: int, attn: nn.Module, drop_rate: float) -> nn.Module:
        return LocalPerceptionBlock(width, attn, drop_rate)

    def convert(self, tensors: Tensors) -> Tensors:
        return convert_datpp(tensors)
