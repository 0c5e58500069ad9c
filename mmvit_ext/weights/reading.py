"""Read a checkpoint file without running anything that it holds."""

import pickle
import re
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ..errors import WeightsError

Tensors = dict[str, Tensor]


class Unread:
    """Takes the place of metadata that safe mode refuses and that we have no use for."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


# Each name is rebuilt as something harmless, and the class that it names is never imported.
# Safe mode fills only torch's own mapping types, so allowing a dict subclass by name is not enough.
_MAPPINGS = ("yacs.config.CfgNode", "mmengine.config.config.ConfigDict")
_UNREAD = (
    "argparse.Namespace",
    "builtins.getattr",  # how HistoryBuffer stores its methods
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{f}"
        for core in ("core", "_core")
        for f in ("_reconstruct", "scalar")
    ),
)
_STAND_INS: list[Any] = [(OrderedDict, name) for name in _MAPPINGS]
_STAND_INS += [(Unread, name) for name in _UNREAD]
_WRAPPERS = ("state_dict", "model", "module")


def read_file(path: Path, label: str | None = None) -> dict[str, Any]:
    """A `.pth` or safetensors file's contents, on the CPU. Errors call the file `label`."""
    label = label or str(path)
    if not path.is_file():
        raise WeightsError(f"{label} {'is a folder' if path.is_dir() else 'does not exist'}")
    with path.open("rb") as file:
        head = file.read(512)
        file.seek(0)
        try:
            if head[8:10] == b'{"':
                return safetensors.torch.load_file(path)
            # Before torch 2.6 a name cannot be mapped, so files with such metadata are refused.
            maps_names = torch.__version__ >= "2.6"
            with torch.serialization.safe_globals(_STAND_INS) if maps_names else nullcontext():
                contents = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            raise WeightsError(f"{label} {_diagnose(head, error)}") from error
    if not isinstance(contents, dict):
        raise WeightsError(f"{label} holds a {type(contents).__name__}, not a dict of tensors")
    return contents


def _diagnose(head: bytes, error: Exception) -> str:
    if not head:
        return "is empty. Download or copy it again."
    if re.search(rb"<(!doctype|html|head|body|\?xml)", head, re.IGNORECASE):
        return "is an HTML page, not a checkpoint. Open the link in a browser and save the file."
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not a checkpoint. Run `git lfs pull`."
    refused = re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error))
    if isinstance(error, pickle.UnpicklingError) and refused:
        return (
            f"holds a pickled {refused[1]}, and reading that could run code. If you trust the "
            "file, load it yourself and save its state dict alone."
        )
    if head.startswith((b"PK", b"\x80")) or head[8:10] == b'{"':
        return "is truncated or corrupt. Download or copy it again."
    return f"is not a PyTorch or safetensors checkpoint: it starts with {head[:16]!r}."


def unwrap(contents: Mapping[str, Any], label: str) -> Tensors:
    """The model's tensors, out of a training script's wrapper and without DDP's prefix."""
    for key in _WRAPPERS:
        if isinstance(contents.get(key), Mapping):
            return unwrap(contents[key], label)
    tensors = {
        str(key).removeprefix("module."): value
        for key, value in contents.items()
        if isinstance(value, Tensor)
    }
    if not tensors:
        raise WeightsError(
            f"{label} holds no tensors at its top level or under {', '.join(_WRAPPERS)}. "
            f"Its keys are {list(contents)[:8]}."
        )
    return tensors
