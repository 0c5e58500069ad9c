"""The released weights that a backbone's name stands for."""

from dataclasses import dataclass

from ..errors import require

SCHEME = "mmvit://"

Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Weights:
    """One released file. `mean` and `std` are for RGB input from 0 to 255."""

    file_name: str
    url: str
    page: str  # where a person can get the file, if `url` fails
    licence: str
    published_top1: float
    url_verified: bool = False  # whether we have downloaded from `url`
    mean: Triple = (123.675, 116.28, 103.53)
    std: Triple = (58.395, 57.12, 57.375)


def _seafile(file_name: str, share_id: str, top1: float) -> Weights:
    """The DAT authors link share pages; `?dl=1` asks Seafile for the file itself."""
    page = f"https://cloud.tsinghua.edu.cn/f/{share_id}/"
    return Weights(file_name, f"{page}?dl=1", page, "Apache-2.0", top1)


CATALOGUE: dict[str, Weights] = {
    "dat_tiny": _seafile("dat_tiny_in1k_224.pth", "1367349deefc48efa650", 82.0),
    "dat_small": _seafile("dat_small_in1k_224.pth", "f04b18081e3e4606adb7", 83.7),
    "dat_base": _seafile("dat_base_in1k_224.pth", "a8d2a9645d454120b635", 84.0),
    "dat_base_384": _seafile("dat_base_in1k_384.pth", "cf6a6b543cd64e0d8e43", 84.8),
}


def catalogued(source: str) -> Weights | None:
    """The entry that `mmvit://NAME` names; None for a path or a URL."""
    if not source.startswith(SCHEME):
        return None
    name = source.removeprefix(SCHEME)
    accepted = f"a path, a URL or one of the released weights ({', '.join(CATALOGUE)})"
    require(name in CATALOGUE, "pretrained", name, accepted)
    return CATALOGUE[name]
