"""Find and read configs, and set their pretrained weights."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.layout import sections
from ..errors import MMViTError

if TYPE_CHECKING:
    from mmengine import Config

LOGGERS = {
    name.lower(): f"{name}VisBackend"
    for name in ("Tensorboard", "Wandb", "MLflow", "ClearML", "Neptune", "DVCLive", "Aim")
}
_PACKAGE = Path(__file__).resolve().parents[1]


def recipes() -> dict[str, Path]:
    """The shipped configs by name. A wheel has them under `.mim`, and a checkout at its top."""
    packaged = _PACKAGE / ".mim" / "configs"
    folder = packaged if packaged.is_dir() else _PACKAGE.parent / "configs"
    return {p.stem: p for p in sorted(folder.rglob("*.py")) if p.parent.name != "_base_"}


def main_recipes() -> list[str]:
    """Each family's Mask R-CNN, RetinaNet and UperNet."""
    return [name for name, path in recipes().items() if path.parent.name == "configs"]


def load_config(config: str | Path) -> "Config":
    """Read a config file, or the shipped recipe of that name."""
    path = Path(config).expanduser()
    if not path.is_file():
        shipped = recipes().get(str(config).removesuffix(".py"))
        if shipped is None:
            raise MMViTError(f"{config} is neither a file nor a shipped recipe; see `mmvit list`.")
        path = shipped
    from mmengine import Config  # late, so that `mmvit list` needs no host

    return Config.fromfile(path.absolute())


def set_pretrained(cfg: Any, source: str) -> None:
    """Start every backbone of the model from `source`, or from random weights for "none"."""
    owners = [s for s in sections(cfg["model"]) if isinstance(s.get("backbone"), dict)]
    if not owners:
        raise MMViTError("--pretrained needs a model with a backbone, and this config has none.")
    for owner in owners:
        owner.pop("pretrained", None)
        owner["backbone"].pop("pretrained", None)
        random = source.lower() == "none"
        owner["backbone"]["init_cfg"] = (
            None if random else {"type": "Pretrained", "checkpoint": source}
        )
