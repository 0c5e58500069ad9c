"""Hooks that our runner always registers."""

from pathlib import Path
from typing import Any

from mmengine.dist import broadcast, master_only
from mmengine.hooks import Hook
from torch.nn.modules.batchnorm import _BatchNorm

from ..evaluation.record import write_record
from .checkpoints import make_plain
from .resume import pace


class SameStatisticsHook(Hook):
    """Validate the model that gets saved.

    mmengine 0.10 does not broadcast buffers, so plain BatchNorm differs on every rank.
    """

    priority = "HIGHEST"

    def before_val(self, runner: Any) -> None:
        for module in runner.model.modules():
            if isinstance(module, _BatchNorm):
                for buffer in module.buffers():
                    broadcast(buffer)


class PlainCheckpointHook(Hook):
    """Runs after every other hook has added to the checkpoint."""

    priority = "LOWEST"

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["meta"].update(pace(runner))
        checkpoint["meta"]["trains_statistics"] = [
            prefix for prefix, backbone in runner.backbones.items() if not backbone.norm_eval
        ]
        make_plain(checkpoint)


class ResultRecordHook(Hook):
    """Writes `result.json` in the work folder after a test."""

    priority = "LOWEST"

    @master_only
    def after_test_epoch(self, runner: Any, metrics: dict[str, Any] | None = None) -> None:
        loop = runner.test_loop
        protocol = {
            "evaluators": [
                getattr(metric, "protocol", {"name": type(metric).__name__})
                for metric in loop.evaluator.metrics
            ],
            "images": len(loop.dataloader.dataset),
            "batch_size": loop.dataloader.batch_size,
            "tta": "module" in runner.cfg.get("model", {}),
            "amp": bool(getattr(loop, "fp16", False)),
        }
        path = write_record(
            Path(runner.work_dir),
            metrics or {},
            protocol=protocol,
            config=runner.cfg.filename,
            checkpoint=runner.loaded_from,
        )
        runner.logger.info(f"Wrote {path}")
