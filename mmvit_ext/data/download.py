"""Fetch, verify and unpack COCO and ADE20K."""

import shutil
import zipfile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pooch
from filelock import FileLock
from tqdm import tqdm

from ..errors import MMViTError

_TIMEOUT_SECONDS = 60


class Archive(NamedTuple):
    url: str
    checksum: str
    parts: tuple[str, ...]  # the files and folders that are taken from it


class DataSet(NamedTuple):
    default_parent: str  # where the recipes look
    root: str  # their data_root, inside that folder
    archives: tuple[Archive, ...]


_COCO = "http://images.cocodataset.org"
DATA_SETS = {
    "coco": DataSet(
        "data/coco",
        "",
        (
            Archive(
                f"{_COCO}/annotations/annotations_trainval2017.zip",
                "md5:f4bbac642086de4f52a3fdda2de5fa2c",
                tuple(f"annotations/instances_{split}2017.json" for split in ("train", "val")),
            ),
            Archive(
                f"{_COCO}/zips/val2017.zip", "md5:442b8da7639aecaf257c1dceb8ba8c80", ("val2017",)
            ),
            Archive(
                f"{_COCO}/zips/train2017.zip",
                "md5:cced6f7f71b7629ddf16f17bbcfab6b2",
                ("train2017",),
            ),
        ),
    ),
    "ade20k": DataSet(
        "data/ade",
        "ADEChallengeData2016",
        (
            Archive(
                "https://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
                "sha1:219e1696abb36c8ba3a3afe7fb2f4b4606a897c7",
                tuple(
                    f"ADEChallengeData2016/{kind}/{split}"
                    for kind in ("images", "annotations")
                    for split in ("training", "validation")
                ),
            ),
        ),
    ),
}


def _fetch(archive: Archive, folder: Path) -> Path:
    """The verified archive. One that is already in `folder` is not fetched again."""
    name = PurePosixPath(archive.url).name
    downloader = pooch.HTTPDownloader(progressbar=True, timeout=_TIMEOUT_SECONDS)
    try:
        return Path(
            pooch.retrieve(archive.url, archive.checksum, name, folder, downloader=downloader)
        )
    except (OSError, ValueError) as error:  # ValueError is pooch's wrong checksum
        raise MMViTError(
            f"Could not download {archive.url}\n  {error}\n"
            f"Run the command again, after saving the file as {folder / name} if need be."
        ) from error


def _unpack(file: Path, target: Path) -> None:
    with zipfile.ZipFile(file) as zipped:
        for member in tqdm(zipped.infolist(), f"Unpacking {file.name}", unit="file"):
            zipped.extract(member, target)


def _present(path: Path) -> bool:
    return path.is_file() or any(path.glob("*"))


def download(name: str, parent: Path | None = None) -> Path:
    """Put the data set under `parent`, and return its data root. Nothing there is replaced.

    Parts get their real names only when all are whole, and a second run reuses the archives.
    """
    data_set = DATA_SETS[name]
    parent = Path(data_set.default_parent) if parent is None else parent
    parent.mkdir(parents=True, exist_ok=True)
    staging = parent / ".unpacking"
    with FileLock(parent / ".download.lock"):
        wanted = []
        for part in (part for archive in data_set.archives for part in archive.parts):
            if _present(parent / part):
                print(f"{parent / part} is already there; it is kept as it is, unchecked")
            else:
                wanted.append(part)
        files = [_fetch(a, parent) for a in data_set.archives if set(a.parts) & set(wanted)]
        shutil.rmtree(staging, ignore_errors=True)
        try:
            for file in files:
                _unpack(file, staging)
            for part in wanted:
                (parent / part).parent.mkdir(parents=True, exist_ok=True)
                (staging / part).replace(parent / part)
        except OSError as error:
            raise MMViTError(f"Could not unpack into {parent}: {error}") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return parent / data_set.root
