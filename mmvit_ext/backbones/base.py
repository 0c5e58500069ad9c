"""What every backbone does alike: outputs, freezing, checkpointing and initialisation."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from mmengine.logging import print_log
from mmengine.model import BaseModule, initialize
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from ..errors import WeightsError, require
from ..weights.cache import local_file
from ..weights.catalogue import SCHEME, catalogued
from ..weights.loading import Match, match, some, under
from ..weights.reading import Tensors, read_file, unwrap
from .families import FAMILIES

STAGES = 4
T = TypeVar("T")


def per_stage(name: str, value: T | Sequence[T]) -> tuple[T, ...]:
    """An option given once for all stages, or as one value for each."""
    if not isinstance(value, list | tuple):
        return (value,) * STAGES  # type: ignore[return-value]
    require(len(value) == STAGES, name, value, f"one value, or {STAGES}, one for each stage")
    return tuple(value)


class Stage(nn.Module):
    """An optional change of resolution, then blocks."""

    def __init__(self, downsample: nn.Module | None, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.downsample = downsample or nn.Identity()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor, with_cp: bool = False) -> Tensor:
        x = self.downsample(x)
        for block in self.blocks:
            # The non-reentrant form also works under DDP, and behind a frozen stem.
            x = checkpoint(block, x, use_reentrant=False) if with_cp else block(x)
        return x


class Backbone(BaseModule):
    """A stem and four stages, at strides 4, 8, 16 and 32, for an image of any size.

    A family's constructor calls this one and then `assemble`. Its modules work on [B, H, W, C].

    Args:
        arch: a row of the family's table.
        in_channels: channels of the input.
        out_indices: the stages to return. Each gets a LayerNorm. Stages after the last of them
            are not run and not trained.
        frozen_stages: −1 freezes nothing, 0 the stem, and n the stem and n stages.
        norm_eval: keep BatchNorm's statistics fixed in training.
        with_cp: recompute each block in the backward pass, to save memory.
        drop_path_rate: stochastic depth at the last block; it rises linearly from 0.
        init_cfg: as in mmengine. `dict(type="Pretrained", checkpoint=...)` takes a path, a URL
            or `mmvit://NAME`, and is loaded by `init_weights`.
        pretrained: short for that `init_cfg`. True names this arch's released weights.
    """

    family: ClassVar[str]
    out_strides: tuple[int, ...]
    out_channels: tuple[int, ...]

    def __init__(
        self,
        arch: str,
        *,
        in_channels: int = 3,
        out_indices: int | Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        drop_path_rate: float = 0.0,
        init_cfg: dict[str, Any] | list[dict[str, Any]] | None = None,
        pretrained: bool | str | os.PathLike[str] | None = None,
    ) -> None:
        archs = FAMILIES[self.family].archs
        require(isinstance(arch, str) and arch in archs, "arch", arch, f"one of {', '.join(archs)}")
        require(_is_int(in_channels, 1), "in_channels", in_channels, "a positive integer")
        require(_is_int(frozen_stages, -1, STAGES), "frozen_stages", frozen_stages, "from -1 to 4")
        in_range = isinstance(drop_path_rate, int | float) and 0 <= drop_path_rate < 1
        require(in_range, "drop_path_rate", drop_path_rate, "at least 0 and below 1")
        if pretrained:
            require(not init_cfg, "pretrained", pretrained, "left out when init_cfg is given")
            source = f"{SCHEME}{self.family}_{arch}" if pretrained is True else pretrained
            init_cfg = {"type": "Pretrained", "checkpoint": source}
        super().__init__(init_cfg)
        self.arch, self.spec = arch, archs[arch]
        self.in_channels, self.out_indices = in_channels, _stage_indices(out_indices)
        self.frozen_stages, self.norm_eval, self.with_cp = frozen_stages, norm_eval, with_cp
        self.drop_path_rate = drop_path_rate
        catalogued(self.pretrained_source or "")  # refuses a name with no released weights

    def drop_rates(self, blocks: int) -> Iterator[float]:
        """Each block's stochastic depth, in order."""
        return (self.drop_path_rate * i / max(1, blocks - 1) for i in range(blocks))

    def assemble(self, stem: nn.Module, stages: Iterable[Stage], widths: Sequence[int]) -> None:
        self.stem, self.stages = stem, nn.ModuleList(stages)
        self.out_norms = nn.ModuleDict({str(i): nn.LayerNorm(widths[i]) for i in self.out_indices})
        self.out_channels = tuple(widths[i] for i in self.out_indices)
        self.out_strides = tuple(4 << i for i in self.out_indices)
        self.train()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """One normalised NCHW map for each of `out_indices`."""
        outputs = {
            i: _to_nchw(self.out_norms[str(i)](x))
            for i, x in enumerate(self._run_stages(images, max(self.out_indices) + 1))
            if i in self.out_indices
        }
        return tuple(outputs[i] for i in self.out_indices)

    def forward_stages(self, images: Tensor) -> tuple[Tensor, ...]:
        """All four NCHW maps, before any output norm."""
        return tuple(_to_nchw(x) for x in self._run_stages(images, STAGES))

    def _run_stages(self, images: Tensor, count: int) -> Iterator[Tensor]:
        fits = images.ndim == 4 and images.shape[1] == self.in_channels
        require(fits, "the input's shape", images.shape, f"[batch, {self.in_channels}, H, W]")
        x = self.stem(images.permute(0, 2, 3, 1).contiguous())
        for stage in self.stages[:count]:
            x = stage(x, self.with_cp and torch.is_grad_enabled())
            yield x

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        for module in self._fixed_modules():
            module.eval().requires_grad_(False)
        if self.norm_eval:
            for module in self.modules():
                if isinstance(module, _BatchNorm):
                    module.eval()
        return self

    def _fixed_modules(self) -> Iterator[nn.Module]:
        """Those that are frozen, and those that no output needs, which DDP would wait for."""
        if self.frozen_stages >= 0:
            yield self.stem
        for i, stage in enumerate(self.stages):
            if i < self.frozen_stages or i > max(self.out_indices):
                yield stage
        yield from (norm for i, norm in self.out_norms.items() if int(i) < self.frozen_stages)

    def _init_steps(self, pretrained: bool) -> list[dict[str, Any]]:
        steps = [self.init_cfg] if isinstance(self.init_cfg, dict) else self.init_cfg or []
        return [
            s for s in steps if ("checkpoint" in s or s.get("type") == "Pretrained") == pretrained
        ]

    @property
    def pretrained_source(self) -> str | None:
        """What `init_weights` will load, if anything."""
        steps = self._init_steps(pretrained=True)
        if not steps:
            return None
        source = steps[-1].get("checkpoint")
        accepted = "a path, a URL or mmvit://NAME (init_cfg=None asks for random weights)"
        require(
            source and isinstance(source, str | os.PathLike), "the checkpoint", source, accepted
        )
        return str(source)

    def init_weights(self) -> None:
        """Apply `init_cfg`, once. The paper's random initialisation is done on construction."""
        if self._is_init:
            return
        initialize(self, self._init_steps(pretrained=False))
        if source := self.pretrained_source:
            self.load_pretrained(source, self._init_steps(pretrained=True)[-1].get("prefix"))
        else:
            print_log(f"{self.name} starts from random weights", "current")
        self._is_init: bool = True

    @property
    def name(self) -> str:
        return f"{self.family}_{self.arch}"

    def convert(self, tensors: Tensors) -> Tensors:
        """The family's converter: released keys to ours, with ours passed through."""
        raise NotImplementedError

    def load_pretrained(self, source: str | os.PathLike[str], prefix: str | None = None) -> None:
        """Fill the trunk from a classifier, backbone, detector or segmentor file, or raise."""
        label = str(source)
        tensors = unwrap(read_file(local_file(label)), label)
        chosen = under(prefix.rstrip(".") + ".", tensors) if prefix else tensors
        found = self.fit(under("backbone.", chosen) or chosen, label)
        self.load_state_dict(found.fitting, strict=False)
        fresh = [
            key for key in self.out_norms.state_dict() if f"out_norms.{key}" not in found.fitting
        ]
        print_log(
            f"{self.name}: loaded {len(found.fitting)} of the {len(tensors)} tensors in {label}; "
            f"the other {len(tensors) - len(found.fitting)} are heads or constants; "
            f"{len(fresh)} output-norm tensors start afresh",
            "current",
        )

    def fit(self, tensors: Tensors, label: str) -> Match:
        """Convert a backbone's tensors, and raise unless they fill the trunk exactly."""
        try:
            found = self._match(tensors)
        except WeightsError as error:
            raise WeightsError(f"{label} does not fit {self.name}: {error}") from None
        if problems := found.problems():
            fitting = [arch for arch in FAMILIES[self.family].archs if self._fits(arch, tensors)]
            if fitting:
                problems.append(f"It fits arch={some(map(repr, fitting))}, with default options.")
            raise WeightsError("\n  ".join([f"{label} does not fit {self.name}:", *problems]))
        return found

    def recognises(self, tensors: Tensors) -> bool:
        """Whether `tensors` are this family's, of any size, and not some other backbone's."""
        trunk = {key for key in self.state_dict() if key.startswith("stages.")}
        return bool(trunk & self.convert(tensors).keys())

    def _match(self, tensors: Tensors) -> Match:
        return match(self, self.convert(tensors), optional=r"out_norms\.")

    def _fits(self, arch: str, tensors: Tensors) -> bool:
        with torch.device("meta"):
            other = type(self)(arch)
        return not other._match(tensors).problems()


def _is_int(value: object, low: int, high: float = float("inf")) -> bool:
    return isinstance(value, int) and low <= value <= high


def _stage_indices(value: int | Sequence[int]) -> tuple[int, ...]:
    indices = tuple(value) if isinstance(value, Sequence) else (value,)
    valid = all(_is_int(i, -STAGES, STAGES - 1) for i in indices)
    stages = tuple(i % STAGES for i in indices) if valid else ()
    distinct = stages and len(set(stages)) == len(stages)
    require(distinct, "out_indices", value, "one or more distinct stages from 0 to 3")
    return stages


def _to_nchw(x: Tensor) -> Tensor:
    """Really contiguous: mmcv's compiled operators ignore strides."""
    return x.permute(0, 3, 1, 2).contiguous()
