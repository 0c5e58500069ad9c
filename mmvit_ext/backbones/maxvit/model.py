"""The MaxViT backbone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from ...errors import require
from ...layers.basic import SpatialMean, initialise, named
from ...layers.norm import norm_class
from ...registry import MODELS
from ...weights.reading import Tensors
from ..base import Backbone, Stage
from ..options import STAGES, is_int, per_stage, switches
from .blocks import Flavour, MaxViTBlock, Stem
from .convert import convert_maxvit

_PARTS = ("M", "W", "G", "MW", "GM", "GW", "WW", "GMW", "MWW")  # each in alphabetical order


@MODELS.register_module()
class MaxViT(Backbone):
    """MaxViT, exact to timm's `*_tf_*` weights and to torchvision's.

    Takes `Backbone`'s arguments, and these.

    Args:
        partition_size: the side P of windows and grids, in place of the pretrained one. Bias
            tables are resized as they load.
        layout: a block's parts in order, once or for each stage: M MBConv, W window attention,
            G grid attention. "MW" drops the grid, "MWW" replaces it, and "WG" drops MBConv.
        parallel: both attention layers read one input and their changes add up. Once or for each
            stage.
        norm_cfg: `dict(type="BN")`, the default, or `dict(type="SyncBN")`.
    """

    family = "maxvit"
    input_weight = "stem.first.conv.weight"

    def __init__(
        self,
        arch: str = "tiny",
        *,
        partition_size: int | None = None,
        layout: str | Sequence[str] = "MWG",
        parallel: bool | Sequence[bool] = False,
        norm_cfg: dict[str, Any] | None = None,
        **common: Any,
    ) -> None:
        super().__init__(arch, **common)
        valid = partition_size is None or is_int(partition_size, 1, 64)
        require(valid, "partition_size", partition_size, "from 1 to 64")
        spec, self.partition_size = self.spec, partition_size
        layouts = per_stage(
            "layout",
            layout,
            lambda parts: isinstance(parts, str) and "".join(sorted(parts)) in _PARTS,
            "M, W and G in any order, with some left out or G replaced by W",
        )
        side_by_side = switches("parallel", parallel)
        for parts, on in zip(layouts, side_by_side, strict=True):
            adjacent = not on or len(parts.strip("M")) == len(parts.replace("M", "")) == 2
            require(
                adjacent, "layout", parts, "one with two adjacent attention layers, if parallel"
            )
        flavour = Flavour(spec.torchvision, norm_class(norm_cfg))
        widths = [spec.width << s for s in range(STAGES)]
        sources, rates = [spec.stem, *widths], self.drop_rates(sum(spec.depths))
        size = partition_size or spec.partition

        def block(s: int, first: bool) -> nn.Module:
            source = sources[s] if first else None
            return MaxViTBlock(
                layouts[s], side_by_side[s], widths[s], source, size, flavour, next(rates)
            )

        stages = [
            Stage(None, (block(s, b == 0) for b in range(n))) for s, n in enumerate(spec.depths)
        ]
        self.assemble(Stem(self.in_channels, spec.stem, flavour), stages, widths)
        initialise(self, partial(nn.init.normal_, std=0.02))

    def make_head(self, width: int, classes: int) -> nn.Module:
        return named(
            pool=SpatialMean(),
            norm=nn.LayerNorm(width),
            hidden=nn.Linear(width, width),
            act=nn.Tanh(),
            fc=nn.Linear(width, classes, bias=not self.spec.torchvision),
        )

    def convert(self, tensors: Tensors) -> Tensors:
        return convert_maxvit(tensors, self.partition_size)
