"""Backbones by name. Listing them imports no torch."""

from collections.abc import Mapping
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import require
from .convit.archs import CONVIT_ARCHS
from .dat.archs import DAT_ARCHS
from .datpp.archs import DATPP_ARCHS
from .maxvit.archs import MAXVIT_ARCHS
from .vig.archs import PVIG_ARCHS, VIG_ARCHS

if TYPE_CHECKING:
    from .base import Backbone


class Family(NamedTuple):
    class_name: str
    module: str
    archs: Mapping[str, Any]


FAMILIES = {
    "maxvit": Family("MaxViT", "mmvit_ext.backbones.maxvit.model", MAXVIT_ARCHS),
    "dat": Family("DAT", "mmvit_ext.backbones.dat.model", DAT_ARCHS),
    "datpp": Family("DATPlusPlus", "mmvit_ext.backbones.datpp.model", DATPP_ARCHS),
    "convit": Family("ConViT", "mmvit_ext.backbones.convit.model", CONVIT_ARCHS),
    "pvig": Family("PyramidViG", "mmvit_ext.backbones.vig.model", PVIG_ARCHS),
    "vig": Family("ViG", "mmvit_ext.backbones.vig.model", VIG_ARCHS),
}


def list_backbones() -> list[str]:
    """Every name that `create_backbone` accepts."""
    return [f"{name}_{arch}" for name, family in FAMILIES.items() for arch in family.archs]


def create_backbone(
    name: str, pretrained: bool | str | PathLike[str] = False, **options: Any
) -> "Backbone":
    """Build a backbone and load its weights.

    Args:
        name: one of `list_backbones()`.
        pretrained: False for random weights, True for the released ones, or a path or URL.
        options: passed to the family's class.
    """
    names = list_backbones()
    require(name in names, "the backbone", name, f"one of {', '.join(names)}")
    prefix, arch = name.split("_", 1)
    family = FAMILIES[prefix]
    backbone = getattr(import_module(family.module), family.class_name)(
        arch, pretrained=pretrained, **options
    )
    if backbone.init_cfg:
        backbone.init_weights()
    return backbone
