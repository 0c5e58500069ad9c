"""The command line. Nothing here imports torch, so that `--help` is instant."""

import argparse
from typing import Any

from .. import __version__
from ..engine.configs import LOGGERS


class _Options(argparse.Action):
    """mmengine's KEY=VALUE parsing, imported only when used. The flag may be repeated."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        from mmengine import DictAction

        if malformed := [value for value in values if "=" not in value]:
            parser.error(f"--cfg-options takes KEY=VALUE, but got {malformed[0]!r}")
        DictAction([], self.dest)(parser, namespace, values)


def _add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", help="a config file, or the name of a shipped recipe")
    add("--work-dir", help="for logs, checkpoints and results (default: work_dirs/CONFIG)")
    add("--data-root", metavar="DIR", help="the data set's folder")
    add("--pretrained", metavar="PATH", help="the backbone's weights: a path, a URL, or none")
    add("--nproc", type=int, metavar="N", help="start N processes on this node, one for each GPU")
    add("--amp", action="store_true", help="use mixed precision")
    add(
        "--cfg-options",
        nargs="+",
        action=_Options,
        default={},
        metavar="KEY=VALUE",
        help="override settings, such as train_cfg.max_epochs=3",
    )
    add("--no-pin-memory", action="store_true", help="do not pin batches in memory")
    add("--no-persistent-workers", action="store_true", help="restart data workers each epoch")
    add(
        "--launcher",
        choices=["none", "pytorch", "slurm", "mpi"],
        default="none",
        help="what started this process",
    )
    add("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)


def _add_train_flags(parser: argparse.ArgumentParser) -> None:
    _add_job_flags(parser)
    add = parser.add_argument
    add(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="continue from CHECKPOINT, or from the work folder's latest",
    )
    add(
        "--auto-scale-lr",
        action="store_true",
        help="scale the learning rate to the batch, in place of keeping the recipe's batch",
    )
    add(
        "--logger", dest="loggers", nargs="+", default=[], choices=LOGGERS, help="also log to these"
    )
    add("--no-validate", action="store_true", help="skip validation")


def _add_test_flags(parser: argparse.ArgumentParser) -> None:
    _add_job_flags(parser)
    add = parser.add_argument
    add("checkpoint", help="the trained model: a path or a URL")
    add("--out", help="save predictions: a .pkl file, or for a segmentor a folder")
    add("--out-item", choices=["pred", "metrics"], help="what --out holds, for a classifier")
    add("--show", action="store_true", help="show predictions in a window")
    add("--show-dir", metavar="DIR", help="save pictures of the predictions")
    add("--wait-time", type=float, default=2.0, help="seconds for each picture under --show")
    add("--interval", type=int, default=1, help="draw every n-th image, for a classifier")
    add("--tta", action="store_true", help="use test-time augmentation")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mmvit", description="Vision backbones for OpenMMLab.")
    parser.add_argument("--version", action="version", version=f"mmvit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        child = commands.add_parser(name, help=summary, description=summary)
        child.add_argument("--traceback", action="store_true", help="show an error's traceback")
        return child

    _add_train_flags(command("train", "train a config"))
    _add_test_flags(command("test", "score a checkpoint, and write result.json"))
    add = command("demo", "train and score small models on generated data").add_argument
    add("--work-dir", default="work_dirs/demo", help="for data and results (default: %(default)s)")
    add(
        "--recipes",
        nargs="+",
        default=["dat_maskrcnn_coco", "dat_upernet_ade20k"],
        metavar="NAME",
        help="main recipes to train in miniature, or all (default: DAT's Mask R-CNN and UperNet)",
    )
    add = command("download", "fetch, verify and unpack a data set").add_argument
    add("name", choices=["coco", "ade20k"])
    add("-o", "--folder", metavar="DIR", help="where to put it (default: data/coco or data/ade)")
    command("doctor", "check the environment, and name the fix for each problem")
    command("list", "list the backbones, their weights, and the recipes")
    return parser
