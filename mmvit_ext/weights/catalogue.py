"""The released weights that a backbone's name stands for."""

from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import NamedTuple

from ..errors import require

SCHEME = "mmvit://"


class Normalisation(NamedTuple):
    """For RGB input from 0 to 255."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]


IMAGENET_INPUT = Normalisation((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))
HALF_INPUT = Normalisation((127.5, 127.5, 127.5), (127.5, 127.5, 127.5))


@dataclass(frozen=True)
class Weights:
    """One released file."""

    file_name: str
    url: str
    page: str  # where a person can get the file, if `url` fails
    licence: str
    published_top1: float | None
    normalisation: Normalisation = IMAGENET_INPUT
    url_verified: bool = False  # whether we have downloaded from `url`


def _seafile(file_name: str, share_id: str, top1: float | None) -> Weights:
    """The DAT authors link share pages; `?dl=1` asks Seafile for the file itself."""
    page = f"https://cloud.tsinghua.edu.cn/f/{share_id}/"
    return Weights(file_name, f"{page}?dl=1", page, "Apache-2.0", top1)


def _timm(model: str, top1: float | None, normalisation: Normalisation = IMAGENET_INPUT) -> Weights:
    page = f"https://huggingface.co/timm/{model}"
    url = f"{page}/resolve/main/model.safetensors"
    return Weights(f"{model}.safetensors", url, page, "Apache-2.0", top1, normalisation)


def _file(url: str, page: str, licence: str, top1: float, normalisation: Normalisation) -> Weights:
    return Weights(PurePath(url).name, url, page, licence, top1, normalisation)


def _maxvit() -> dict[str, Weights]:
    """Top-1 is timm's own. Where both exist, the plain name is the ImageNet-1k file."""
    in1k = {
        "tiny": (83.40, 85.10, 85.66),
        "small": (84.43, 85.54, 86.08),
        "base": (84.86, 86.30, 86.60),
        "large": (84.94, 86.23, 86.53),
    }
    in21k = {
        "base": (None, 87.92, 88.22),
        "large": (None, 87.99, 88.23),
        "xlarge": (None, 88.31, 88.54),
    }
    entries: dict[str, Weights] = {}
    for i, (side, suffix) in enumerate(((224, ""), (384, "_384"), (512, "_512"))):
        for size, scores in in1k.items():
            normalisation = HALF_INPUT if i else IMAGENET_INPUT
            entries[f"maxvit_{size}{suffix}"] = _timm(
                f"maxvit_{size}_tf_{side}.in1k", scores[i], normalisation
            )
        for size, later in in21k.items():
            model = f"maxvit_{size}_tf_{side}.{'in21k_ft_in1k' if i else 'in21k'}"
            entries[f"maxvit_{size}{suffix}{'.in21k' * (size in in1k)}"] = _timm(
                model, later[i], HALF_INPUT
            )
    return entries


def _vig() -> dict[str, Weights]:
    """The authors' files, whose repository states no licence, and mmpretrain's conversions."""
    releases = "https://github.com/huawei-noah/Efficient-AI-Backbones/releases"
    mirror = "https://download.openmmlab.com/mmclassification/v0/vig"
    listing = "https://github.com/open-mmlab/mmpretrain/tree/main/configs/vig"
    rows = {
        "pvig_tiny": ("pyramid-vig/pvig_ti_78.5.pth.tar", 78.5, "eb77347d", 78.38),
        "pvig_small": ("pyramid-vig/pvig_s_82.1.pth.tar", 82.1, "9433dc96", 82.00),
        "pvig_medium": ("pyramid-vig/pvig_m_83.1.pth.tar", 83.1, "21057a6d", 83.12),
        "pvig_base": ("pyramid-vig/pvig_b_83.66.pth.tar", 83.7, "dbab3c85", 83.59),
        "vig_tiny": ("vig/vig_ti_74.5.pth", 73.9, "6414c684", 74.40),
        "vig_small": ("vig/vig_s_80.6.pth", 80.4, "5338bf3b", 80.61),
        "vig_base": ("vig/vig_b_82.6.pth", 82.3, "92f6f12f", 82.62),
    }
    entries = {}
    for name, (path, top1, digest, mirrored_top1) in rows.items():
        entries[name] = _file(
            f"{releases}/download/{path}", releases, "not stated", top1, HALF_INPUT
        )
        url = f"{mirror}/{name.replace('_', '-')}_3rdparty_in1k_20230117-{digest}.pth"
        entries[f"{name}.mmpretrain"] = _file(url, listing, "not stated", mirrored_top1, HALF_INPUT)
    return entries


# Whole DAT++ models, to give to `mmvit test`. Their repositories state no licence.
_DATPP_MODELS = {
    "tiny.retinanet_1x": "8e49b993adf242829ee1",
    "tiny.retinanet_3x": "ff4e48c036cb4d9badca",
    "small.retinanet_1x": "c1585651b3ec41fa9eb5",
    "small.retinanet_3x": "3687b77098a647adb54f",
    "tiny.maskrcnn_1x": "2b61106279ae488bbb45",
    "tiny.maskrcnn_3x": "a7db396a372449779347",
    "small.maskrcnn_1x": "8f3653c027974136a74a",
    "small.maskrcnn_3x": "3bde5a98a0ca46d8b2ee",
    "tiny.cascade_3x": "1aa96891dda24451bbf8",
    "base.cascade_3x": "9ea06105dd394b8d97ac",
    "tiny.upernet": "de75c7e1622847268f4f",
    "small.upernet": "2f4a2be90a08477fa4b3",
    "base.upernet": "7c442d4371c4433aa428",
    "tiny.semfpn": "9a9df06dec1440a39bcb",
}

# A key is a backbone's name, for the weights that `pretrained=True` loads, or that name and a tag.
CATALOGUE: dict[str, Weights] = {
    **_maxvit(),
    "maxvit_tiny_torchvision": _file(
        "https://download.pytorch.org/models/maxvit_t-bc5ab103.pth",
        "https://pytorch.org/vision/stable/models/maxvit.html",
        "BSD-3-Clause",
        83.70,
        IMAGENET_INPUT,
    ),
    "dat_tiny": _seafile("dat_tiny_in1k_224.pth", "1367349deefc48efa650", 82.0),
    "dat_small": _seafile("dat_small_in1k_224.pth", "f04b18081e3e4606adb7", 83.7),
    "dat_base": _seafile("dat_base_in1k_224.pth", "a8d2a9645d454120b635", 84.0),
    "dat_base_384": _seafile("dat_base_in1k_384.pth", "cf6a6b543cd64e0d8e43", 84.8),
    "datpp_tiny": _seafile("dat_pp_tiny_in1k_224.pth", "14c5ddae10b642e68089", 83.9),
    "datpp_small": _seafile("dat_pp_small_in1k_224.pth", "4c2a76360c964fbd81d5", 84.6),
    "datpp_base": _seafile("dat_pp_base_in1k_224.pth", "8e30492404d348d89f25", 84.9),
    "datpp_base.384": _seafile("dat_pp_base_in1k_384.pth", "032dc804cdf44bf18bb5", 85.9),
    **{
        f"datpp_{tag}": replace(_seafile(f"datpp_{tag}.pth", share_id, None), licence="not stated")
        for tag, share_id in _DATPP_MODELS.items()
    },
    "convit_tiny": _timm("convit_tiny.fb_in1k", 73.12),
    "convit_small": _timm("convit_small.fb_in1k", 81.42),
    "convit_base": _timm("convit_base.fb_in1k", 82.29),
    **_vig(),
}


def catalogued(source: str) -> Weights | None:
    """The entry that `mmvit://NAME` names; None for a path or a URL."""
    if not source.startswith(SCHEME):
        return None
    name = source.removeprefix(SCHEME)
    accepted = "a path, a URL or released weights (`mmvit list` shows them)"
    require(name in CATALOGUE, "pretrained", name, accepted)
    return CATALOGUE[name]


def identify(source: str) -> Weights | None:
    """The entry that a name, a URL or a file's name stands for, if any."""
    file_name = PurePath(source).name
    same = (
        e for n, e in CATALOGUE.items() if source in (SCHEME + n, e.url) or file_name == e.file_name
    )
    return next(same, None)
