"""Which checkpoint continues a run, and whether it can."""

from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object

from ..errors import MMViTError, WeightsError


def latest_checkpoint(work_dir: str | Path) -> str | None:
    """What `last_checkpoint` names. It holds an absolute path, but the folder may have moved."""
    pointer = Path(work_dir, "last_checkpoint").absolute()
    named = pointer.read_text().strip() if pointer.is_file() else ""
    if not named:
        return None
    beside = pointer.with_name(Path(named).name)
    return str(beside) if beside.exists() else named


def refuse_to_overwrite(cfg: Any) -> None:
    """Any run but the folder's own would replace its checkpoints one by one."""
    earlier = cfg.get("work_dir") and latest_checkpoint(cfg["work_dir"])
    if not earlier or not Path(earlier).exists():
        return
    source = Path(cfg.get("load_from") or earlier)
    if not (cfg.get("resume") and source.parent.resolve() == Path(earlier).parent.resolve()):
        raise MMViTError(
            f"{cfg['work_dir']} holds an earlier run ({Path(earlier).name}). Continue it with a "
            "bare --resume, or choose another --work-dir."
        )


def require_agreement(resumed: dict[str, Any] | None) -> None:
    """Nodes that share no disk would otherwise wait for each other in different collectives."""
    starts = all_gather_object(resumed["meta"].get("iter") if resumed else None)
    if len(set(starts)) > 1:
        raise MMViTError(
            f"The ranks would start from different updates: {starts}. To resume, every node needs "
            "the checkpoint. Use a shared work folder, or copy the first node's to the others."
        )


def pace(runner: Any) -> dict[str, int | None]:
    """What gives a planned run's count of updates its meaning. A checkpoint stores it."""
    by_epoch = runner.plan and not runner.train_dataloader.indices.endless
    return {
        "global_batch": runner.plan and runner.plan.global_batch,
        "epoch_length": len(runner.train_dataloader) if by_epoch else None,
    }


def check_resumable(checkpoint: dict[str, Any], label: str, now: dict[str, int | None]) -> None:
    """Refuse to continue without the optimiser, or at another pace than `now`."""
    way_out = f"To start a new run from its weights, use --cfg-options load_from={label}"
    if not {"optimizer", "message_hub"} <= checkpoint.keys():
        raise WeightsError(f"{label} has no optimiser state, so it cannot be resumed. {way_out}")
    meta, batch, length = checkpoint["meta"], now["global_batch"], now["epoch_length"]
    if (before := meta.get("global_batch", batch)) != batch:
        then, here = (f"{n} images an update" if n else "no batch plan" for n in (before, batch))
        raise WeightsError(
            f"{label} was trained with {then}, and this run would use {here}. Resume with the "
            f"same batch_plan and flags. {way_out}"
        )
    into_epoch = meta["iter"] - meta["epoch"] * (length or 0)
    if length and (meta.get("epoch_length", length) != length or not 0 <= into_epoch <= length):
        raise WeightsError(
            f"{label} is at update {meta['iter']} after {meta['epoch']} epochs, but an epoch now "
            f"has {length} updates. The training set or the batch has changed. {way_out}"
        )
