"""The `mmvit_ext` scope. mmengine imports this module when it meets type="mmvit_ext.X"."""

from mmengine import registry as root
from mmengine.registry import Registry

from .backbones.families import FAMILIES


def _scoped(parent: Registry, *locations: str) -> Registry:
    return Registry(parent.name, parent=parent, scope="mmvit_ext", locations=list(locations))


MODELS = _scoped(root.MODELS, *(family.module for family in FAMILIES.values()))
RUNNERS = _scoped(root.RUNNERS, "mmvit_ext.engine.runner")
LOOPS = _scoped(root.LOOPS, "mmvit_ext.engine.loops")
OPTIM_WRAPPERS = _scoped(root.OPTIM_WRAPPERS, "mmvit_ext.engine.amp")
