"""Join the process group on whatever devices the machine has."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..errors import MMViTError


def choose_backend(env_cfg: dict[str, Any], processes: int) -> str:
    """The config's backend on GPUs, and gloo on a machine with none.

    NCCL needs a GPU for each of the node's `processes`. Ranks may share one only when the config
    asks for gloo.
    """
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    backend = env_cfg.get("dist_cfg", {}).get("backend", "nccl") if gpus else "gloo"
    if backend != "gloo" and processes > gpus:
        raise MMViTError(
            f"{processes} processes need {processes} GPUs, but this machine shows {gpus}. "
            f"Ask for at most {gpus}, or check CUDA_VISIBLE_DEVICES."
        )
    return str(backend)


def join_torchrun(env_cfg: dict[str, Any]) -> None:
    """mmengine 0.10 calls `torch.cuda.set_device(LOCAL_RANK)` even where there is no such GPU."""
    if "RANK" not in os.environ:
        raise MMViTError("--launcher pytorch is for torchrun. Use --nproc N to start N processes.")
    local_rank = int(os.environ["LOCAL_RANK"])
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    options = {**env_cfg.get("dist_cfg", {}), "backend": choose_backend(env_cfg, processes)}
    if "timeout" in options:
        options["timeout"] = timedelta(seconds=options["timeout"])
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    dist.init_process_group(**options)
