"""Turn a catalogue name, URL or path into a local file."""

import hashlib
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pooch
import torch
from filelock import FileLock

from ..errors import WeightsError, require
from .catalogue import catalogued
from .reading import read_file

_TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    """Torch's own checkpoint cache, which TORCH_HOME moves."""
    return Path(torch.hub.get_dir(), "checkpoints")


def local_file(source: str) -> Path:
    """The file for `source`, downloaded first if it is remote and not yet cached."""
    if entry := catalogued(source):
        return _download(entry.url, cache_folder() / entry.file_name, entry.page)
    if "://" not in source:
        return Path(source).expanduser()
    url = urlsplit(source)
    accepted = "a path, an http(s) URL or mmvit://NAME"
    require(url.scheme in ("http", "https"), "a checkpoint", source, accepted)
    digest = hashlib.sha256(source.encode()).hexdigest()[:12]  # many URLs end in the same name
    return _download(source, cache_folder() / f"{digest}-{Path(url.path).name[-100:]}", source)


def _download(url: str, target: Path, page: str) -> Path:
    """The lock lets one process of a node download; only a readable file enters the cache."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.part")
    with FileLock(f"{target}.lock"):
        if target.exists():
            return target
        print(f"Downloading {url} to {target}", file=sys.stderr)
        try:
            fetch = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS)
            fetch(url, str(partial), None)
            read_file(partial, "The reply")
            partial.replace(target)
        except (OSError, WeightsError) as error:
            raise WeightsError(
                f"Could not download {url}\n  {error}\n"
                f"Get the file from {page} and pass it with --pretrained PATH "
                "(pretrained=PATH in Python). --pretrained none trains from random weights."
            ) from error
        finally:
            partial.unlink(missing_ok=True)
    return target
