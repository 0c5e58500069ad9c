"""The official and mmpretrain key names to ours."""

import re

from ...weights.loading import Rule, apply_rules
from ...weights.reading import Tensors

_BLOCK = r"((?:stages\.\d\.)?blocks\.\d+)\."
_LAYERS = {
    r"0\.fc1": "fc1",
    r"0\.fc2": "fc2",
    r"0\.graph_conv\.gconv\.nn2?": "graph_conv.update",
    r"0\.graph_conv\.gconv\.nn1": "graph_conv.message",
    r"1\.fc1": "ffn.fc1",
    r"1\.fc2": "ffn.fc2",
}
_PARTS = ("conv", "norm")
_RULES: list[Rule] = [
    (r".*\.relative_pos$", None),  # a constant, which is rebuilt from its formula
    (r"pos_embed$", "stem.pos_embed"),
    *(
        (rf"stem\.(?:convs\.)?{3 * i + j}\.(\w+)$", rf"stem.convs.{i}.{part}.\1")
        for i in range(5)
        for j, part in enumerate(_PARTS)
    ),
    *(
        (rf"{_BLOCK}{theirs}\.{j}\.", rf"\1.{ours}.{part}.")
        for theirs, ours in _LAYERS.items()
        for j, part in enumerate(_PARTS)
    ),
    (rf"{_BLOCK}0\.graph_conv\.gconv\.eps", r"\1.graph_conv.eps"),
    *(
        (rf"(stages\.\d\.downsample)\.(?:conv\.)?{j}\.", rf"\1.{part}.")
        for j, part in enumerate(_PARTS)
    ),
    (r"(prediction\.0|head\.fc1)\.", "head.hidden.conv."),
    (r"(prediction\.1|head\.bn)\.", "head.hidden.norm."),
    (r"(prediction\.4|head\.fc2)\.", "head.fc."),
]


def convert_vig(tensors: Tensors) -> Tensors:
    # The official pyramid is one list, in which the downsamplers take numbers too.
    found = (re.match(r"backbone\.(\d+)\.conv\.", key) for key in tensors)
    starts = [0, *sorted({int(match[1]) for match in found if match})]

    def step(stage: int, index: int) -> str:
        if stage and not index:
            return f"stages.{stage}.downsample."
        return f"stages.{stage}.blocks.{index - bool(stage)}."

    def official(match: re.Match[str]) -> str:
        index = int(match[1])
        stage = sum(start <= index for start in starts) - 1
        return step(stage, index - starts[stage]) if len(starts) > 1 else f"blocks.{index}."

    def place(key: str) -> str:
        key = re.sub(r"^stages\.(\d)\.(\d+)\.", lambda m: step(int(m[1]), int(m[2])), key)
        return re.sub(r"^backbone\.(\d+)\.", official, key)

    return apply_rules({place(key): tensor for key, tensor in tensors.items()}, _RULES)
