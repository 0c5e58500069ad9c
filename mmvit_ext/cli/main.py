"""The entry point, and how errors reach the user."""

import os
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from ..compat.hosts import advice
from ..errors import ERROR_FOLDER_VARIABLE, MMViTError
from . import commands
from .arguments import build_parser

_SIMPLE_COMMANDS: dict[str, Callable[..., int]] = {
    "demo": commands.demo,
    "download": commands.download,
    "doctor": commands.doctor,
    "list": commands.show_list,
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    _quieten_hosts()
    show_traceback = "--traceback" in arguments
    try:
        flags = vars(build_parser().parse_args(arguments))
        command, show_traceback = flags.pop("command"), flags.pop("traceback")
        if command in _SIMPLE_COMMANDS:
            return _SIMPLE_COMMANDS[command](**flags)
        return commands.run_job(command, arguments, **flags)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        _report(traceback.format_exc() if show_traceback else _describe(error))
        return 1


def _quieten_hosts() -> None:
    """The hosts' use of deprecated interfaces is nothing that a user can act on."""
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings(
            "ignore", category=category, module="mm(engine|cv|det|seg|pretrain)"
        )


def _describe(error: Exception) -> str:
    if isinstance(error, MMViTError):
        return str(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    if fix := advice(error) or advice(error.__cause__ or error):
        return f"{summary}\n{fix}"
    # It may have taken days to get here, so keep the evidence.
    with tempfile.NamedTemporaryFile("w", prefix="mmvit-", suffix=".log", delete=False) as file:
        traceback.print_exception(error, file=file)
    # A data worker's error carries that worker's stack in its text.
    summary = summary.splitlines()[-1] if "Traceback (most recent" in summary else summary
    return f"{summary}\nThe details are in {file.name}; --traceback prints them."


def _report(message: str) -> None:
    """A rank that we launched hands its message to the launcher, which prints the first."""
    if (folder := os.environ.get(ERROR_FOLDER_VARIABLE)) and Path(folder).is_dir():
        Path(folder, str(time.time_ns())).write_text(f"rank {os.environ['RANK']}: {message}")
    else:
        print(f"mmvit: error: {message}", file=sys.stderr)
