"""What each command prints. Tasks are imported late, so a command loads only what it uses."""

import shlex
import textwrap
from pathlib import Path
from typing import Any

from ..backbones.families import list_backbones
from ..engine.configs import main_recipes, recipes
from ..weights.catalogue import CATALOGUE

_HEADLINES = {
    "coco/bbox_mAP": "box AP",
    "coco/bbox_mAP_50": "box AP50",
    "coco/segm_mAP": "mask AP",
    "coco/segm_mAP_50": "mask AP50",
    "mIoU": "mIoU",
}


def run_job(command: str, arguments: list[str], nproc: int | None, **flags: Any) -> int:
    from ..tasks.run import Evaluation, Training

    del flags["local_rank"]  # the launcher's variables say the same
    job = (Training if command == "train" else Evaluation)(**flags)
    if nproc is None or job.launcher != "none":
        job.run()
    else:
        job.launch(arguments, nproc)
    return 0


def demo(work_dir: str, recipes: list[str]) -> int:
    from ..tasks import demo

    lines = []
    for recipe, metrics, folder in demo.demo(
        Path(work_dir), main_recipes() if recipes == ["all"] else recipes
    ):
        scores = (
            f"{label} {metrics[key] / (100 if key == 'mIoU' else 1):.3f}"
            for key, label in _HEADLINES.items()
            if key in metrics
        )
        lines += [f"{recipe}: {', '.join(scores)}", f"  result.json and pictures/ are in {folder}"]
    print("\nOn validation images, from 0 to 1:", *lines, sep="\n")
    return 0


def download(name: str, folder: str | None) -> int:
    from ..data.download import download

    root = download(name, Path(folder).expanduser() if folder else None)
    print(f"{name} is ready: --data-root {shlex.quote(str(root))}\nThe .zip files can be deleted.")
    return 0


def doctor() -> int:
    from ..tasks.doctor import examine

    problems = 0
    for subject, state, fix, problem in examine():
        problems += problem
        print(f"{subject:16}{'PROBLEM: ' * problem}{state}", flush=True)
        if fix:
            print(textwrap.indent(fix, " " * 16))
    print(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found.")
    return int(problems > 0)


def show_list() -> int:
    print(f"{'Backbone (.tag: other weights)':32}{'Published top-1':17}{'Licence':14}Weights")
    for backbone in list_backbones():
        entries = {name: e for name, e in CATALOGUE.items() if name.partition(".")[0] == backbone}
        for name, entry in entries.items():
            address = entry.url + " (unverified address)" * (not entry.url_verified)
            print(f"{name:32}{entry.published_top1 or '':<17}{entry.licence:14}{address}")
        if not entries:
            print(f"{backbone:63}none released")
    print("\nRecipes", *recipes(), sep="\n  ")
    return 0
