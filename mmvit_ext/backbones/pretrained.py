"""Fill a backbone from a file, or say why the file does not fit."""

import re
from typing import TYPE_CHECKING

import torch
from mmengine.logging import print_log
from torch import Tensor

from ..errors import WeightsError
from ..weights.cache import local_file
from ..weights.loading import Match, match, some, under
from ..weights.reading import Tensors, read_file, unwrap
from .families import FAMILIES

if TYPE_CHECKING:
    from .base import Backbone

_OUTPUTS = r"(out_norms|pyramid|head)\."  # not the trunk: either side may lack these


def backbone_part(tensors: Tensors) -> Tensors:
    """A whole model's backbone and classifier head, or all of any other file.

    In ViG's official files `backbone.` followed by a number is the list of blocks, not a wrapper.
    """
    if not any(re.match(r"backbone\.\D", key) for key in tensors):
        return tensors
    return {k: t for k, t in tensors.items() if k.startswith("head.")} | under("backbone.", tensors)


def load_pretrained(net: "Backbone", source: str, prefix: str | None = None) -> None:
    """Load a classifier, backbone, detector or segmentor file, and log one summary line."""
    tensors = unwrap(read_file(local_file(source), source), source)
    chosen = backbone_part(under(prefix.rstrip(".") + ".", tensors) if prefix else tensors)
    fitting = fit(net, chosen, source, adapt=True)
    net.load_state_dict(fitting, strict=False)
    fresh = [key for key, _ in net.named_parameters() if key not in fitting]
    line = (
        f"{net.name}: loaded {len(fitting)} of the {len(tensors)} tensors in {source}; the other "
        f"{len(tensors) - len(fitting)} are heads, constants or parts that the options leave out"
    )
    if fresh:
        line += f"; starting afresh: {some(fresh)}"
    if net.in_channels != 3:
        line += f"; the first convolution serves {net.in_channels} channels"
    print_log(line, "current")


def fit(net: "Backbone", tensors: Tensors, label: str, adapt: bool) -> Tensors:
    """The tensors under our keys. Raises unless they fill the trunk exactly.

    With `adapt`, as when training starts, an RGB stem is spread over other channels, and a head
    for other classes and the parts that the options leave out are dropped.
    """
    try:
        converted = net.convert(tensors)
    except WeightsError as error:
        raise WeightsError(f"{label} does not fit {net.name}: {error}") from None
    found = _match(net, _adapted(net, converted) if adapt else converted)
    if problems := found.problems():
        if fitting := [arch for arch in FAMILIES[net.family].archs if _fits(net, arch, tensors)]:
            problems.append(f"It fits arch={some(map(repr, fitting))}, with default options.")
        raise WeightsError("\n  ".join([f"{label} does not fit {net.name}:", *problems]))
    return found.fitting


def recognises(net: "Backbone", tensors: Tensors) -> bool:
    """Whether `tensors` are this family's, of any size. Other backbones share a few key names."""
    ours, theirs = net.state_dict().keys(), net.convert(tensors).keys()
    return len(ours & theirs) > min(len(ours), len(theirs)) / 2


def _match(net: "Backbone", tensors: Tensors) -> Match:
    return match(net, tensors, optional=_OUTPUTS)


def _default_twin(net: "Backbone", arch: str) -> "Backbone":
    with torch.device("meta"):
        return type(net)(arch)


def _fits(net: "Backbone", arch: str, tensors: Tensors) -> bool:
    other = _default_twin(net, arch)
    return not _match(other, other.convert(tensors)).problems()


def _adapted(net: "Backbone", tensors: Tensors) -> Tensors:
    own = net.state_dict()
    tensors = {
        key: t
        for key, t in tensors.items()
        if not (key.startswith("head.fc.") and t.shape[:1] != (net.num_classes,))
    }
    if any(key not in own and not re.match(_OUTPUTS, key) for key in tensors):
        left_out = _default_twin(net, net.arch).state_dict().keys() - own.keys()
        tensors = {key: t for key, t in tensors.items() if key not in left_out}
    stem = tensors.get(net.input_weight)
    if stem is not None and stem.shape[1:2] == (3,) and net.in_channels != 3:
        tensors[net.input_weight] = _spread(stem, net.in_channels)
    return tensors


def _spread(weight: Tensor, channels: int) -> Tensor:
    """Repeat the RGB kernels, scaled so that a grey input gives the response that it gave."""
    if channels < 3:
        return weight.sum(1, keepdim=True).repeat(1, channels, 1, 1) / channels
    colour = torch.arange(channels) % 3
    return weight[:, colour] / colour.bincount()[colour, None, None]
