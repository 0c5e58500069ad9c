"""Supply `mmcv._ext` where it is absent (mmcv-lite 2.x, and the forks without operators).

mmdet and mmseg do not import without that module. Its entries load `operators.py`, and with it
torch, only when they are called.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from ..errors import MMViTError

NAME = "mmcv._ext"
OPERATORS = (
    "nms",
    "roi_align_forward",
    "roi_align_backward",
    "sigmoid_focal_loss_forward",
    "sigmoid_focal_loss_backward",
)


class MissingOperatorError(MMViTError, NotImplementedError):
    """A model called one of mmcv's compiled operators that the stand-in does not cover."""

    def __init__(self, operator: str) -> None:
        super().__init__(
            f"mmcv's operator '{operator}' is not available: this mmcv has no compiled operators, "
            f"and mmvit_ext stands in only for {', '.join(OPERATORS)}. Use a model that does "
            "without it, or an environment with compiled mmcv."
        )


class StandIn(ModuleType):
    """Has every name, as mmcv checks for them all on import; the uncovered fail when called."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)

        def operator(*args: Any, **kwargs: Any) -> Any:
            if name not in OPERATORS:
                raise MissingOperatorError(name)
            return getattr(import_module(".operators", __package__), name)(*args, **kwargs)

        return operator


def supply_mmcv_ext() -> None:
    """Install the stand-in if mmcv is present and has no compiled module. Imports no mmcv."""
    mmcv = find_spec("mmcv")
    if NAME in sys.modules or mmcv is None:
        return
    if PathFinder.find_spec(NAME, mmcv.submodule_search_locations) is None:
        module = StandIn(NAME)
        # mmengine takes a spec with a loader to mean that `mmcv.ops` can be imported.
        module.__spec__ = ModuleSpec(NAME, Loader(), origin="mmvit_ext")
        sys.modules[NAME] = module


def stand_in_active() -> bool:
    return isinstance(sys.modules.get(NAME), StandIn)
