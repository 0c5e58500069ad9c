"""Where a config expects its data, and whether it is there."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..errors import MMViTError

SPLITS = ("train", "val", "test")
_FOLDER_KEYS = ("img", "img_path", "seg", "seg_map_path")


def sections(node: Any) -> Iterator[dict[str, Any]]:
    """Every dict in part of a config, outermost first."""
    if isinstance(node, dict):
        yield node
        node = list(node.values())
    if isinstance(node, list | tuple):
        for child in node:
            yield from sections(child)


def datasets(cfg: Any, split: str) -> list[dict[str, Any]]:
    """The split's data sets, from inside any that repeat or join them."""
    found = sections(cfg.get(f"{split}_dataloader"))
    return [s for s in found if {"data_root", "ann_file", "data_prefix"} & s.keys()]


def _evaluators(cfg: Any, split: str) -> list[dict[str, Any]]:
    return [s for s in sections(cfg.get(f"{split}_evaluator")) if s.get("ann_file")]


def move_data_root(cfg: Any, root: str) -> None:
    """Point every data set, and every evaluator's annotation file, at `root`."""
    new = Path(root).expanduser().absolute()
    rooted = [d for split in SPLITS for d in datasets(cfg, split) if d.get("data_root")]
    old = {Path(dataset["data_root"]) for dataset in rooted}
    if len(old) != 1:
        raise MMViTError(
            f"--data-root needs a config whose data sets share one data_root, and this one has "
            f"{sorted(map(str, old)) or 'none'}. Set the paths with --cfg-options."
        )
    (before,) = old
    for dataset in rooted:
        dataset["data_root"] = str(new)
    for evaluator in (e for split in SPLITS for e in _evaluators(cfg, split)):
        if Path(evaluator["ann_file"]).is_relative_to(before):
            evaluator["ann_file"] = str(new / Path(evaluator["ann_file"]).relative_to(before))
    cfg["data_root"] = str(new)


def _expected_paths(cfg: Any, split: str) -> Iterator[tuple[Path, bool]]:
    """Each local path, and whether it is a folder."""
    for section in (*datasets(cfg, split), *_evaluators(cfg, split)):
        root, prefixes = section.get("data_root") or "", section.get("data_prefix")
        prefixes = prefixes if isinstance(prefixes, dict) else {}
        entries = [
            (section.get("ann_file"), False),
            *((prefixes.get(k), True) for k in _FOLDER_KEYS),
        ]
        if section.get("type") == "ImageNet":  # which derives its folder from the split
            entries.append((section.get("split"), True))
        for name, is_folder in entries:
            remote = section.get("backend_args") or "://" in f"{root}{name}"
            if name and isinstance(name, str) and not remote:
                yield Path(root, name).absolute(), is_folder


def _state(path: Path, is_folder: bool) -> str:
    if not path.exists():
        return "MISSING"
    return "EMPTY" if is_folder and path.is_dir() and not any(path.iterdir()) else "found"


def check_layout(cfg: Any, splits: Sequence[str]) -> None:
    """Raise, showing the expected layout, unless every file and folder of `splits` is there."""
    paths = dict(entry for split in splits for entry in _expected_paths(cfg, split))
    states = {path: _state(path, is_folder) for path, is_folder in sorted(paths.items())}
    if set(states.values()) - {"found"}:
        layout = "".join(f"  {s:8}{path}{'/' * paths[path]}\n" for path, s in states.items())
        raise MMViTError(
            f"The data set is not where the config expects it. The layout must be:\n{layout}"
            "Put it there, or name its folder with --data-root DIR. "
            "`mmvit download` fetches COCO and ADE20K."
        )
