"""Train or test a config, with the options of the hosts' `train.py` and `test.py`."""

import copy
import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from mmengine import Config
from mmengine.evaluator import DumpResults
from mmengine.fileio import dump
from mmengine.registry import RUNNERS

from ..data.layout import SPLITS, datasets, move_data_root, sections
from ..engine.amp import has_bfloat16
from ..engine.configs import LOGGERS, load_config, set_pretrained
from ..engine.distributed import choose_backend
from ..engine.launch import launch
from ..engine.resume import latest_checkpoint
from ..engine.runner import check_start
from ..errors import MMViTError, require

_FLIP_MERGERS: dict[str, dict[str, Any]] = {
    "mmdet": {
        "type": "DetTTAModel",
        "tta_cfg": {"nms": {"type": "nms", "iou_threshold": 0.5}, "max_per_img": 100},
    },
    "mmseg": {"type": "SegTTAModel"},
    "mmpretrain": {"type": "AverageClsScoreTTA"},
}


@dataclass(kw_only=True)
class Job:
    """What training and testing share. The fields are the commands' flags."""

    config: str | Path
    work_dir: str | Path | None = None
    data_root: str | Path | None = None
    pretrained: str | None = None
    cfg_options: dict[str, Any] = field(default_factory=dict)
    amp: bool = False
    launcher: str = "none"
    no_pin_memory: bool = False
    no_persistent_workers: bool = False

    def configure(self) -> Config:
        """The config with the flags applied."""
        if (here := str(Path.cwd())) not in sys.path:  # for the project's own custom_imports
            sys.path.append(here)
        cfg, options = load_config(self.config), dict(self.cfg_options)
        # The variable is spent by the time that options are merged, so setting it would do nothing.
        if root := self.data_root or options.pop("data_root", None):
            move_data_root(cfg, str(root))
        cfg.merge_from_dict(options)
        self._set_loaders(cfg)
        if self.pretrained is not None:
            set_pretrained(cfg, self.pretrained)
        default_dir = Path("work_dirs", Path(cfg.filename).stem)
        cfg.work_dir = str(self.work_dir or cfg.get("work_dir") or default_dir)
        cfg.launcher = self.launcher
        cfg.setdefault("runner_type", "mmvit_ext.Runner")
        return cfg

    def _set_loaders(self, cfg: Config) -> None:
        for loader in filter(None, (cfg.get(f"{s}_dataloader") for s in SPLITS)):
            if cfg.get("default_scope") == "mmpretrain":  # as its own tools do
                loader.setdefault("collate_fn", {"type": "default_collate"})
            if self.no_pin_memory:
                loader["pin_memory"] = False
            if self.no_persistent_workers or not loader.get("num_workers"):
                loader["persistent_workers"] = False

    def build(self) -> Any:
        """The runner, once the cheap checks have passed."""
        cfg = self.configure()
        self.check(cfg)
        return RUNNERS.build(cfg)

    def check(self, cfg: Config) -> None:
        check_start(cfg, training=isinstance(self, Training))

    def execute(self, runner: Any) -> Any:
        raise NotImplementedError

    def run(self) -> Any:
        """Run in this process."""
        runner = self.build()
        result = self.execute(runner)
        if runner.distributed:
            # DDP keeps the group's threads alive, and one that outlives Python aborts the process.
            runner.model = runner.bare_model
            gc.collect()
            dist.destroy_process_group()
        return result

    def launch(self, arguments: list[str], processes: int) -> None:
        """Check once, here, then run the command line `arguments` in several processes."""
        require(processes > 0, "the number of processes", processes, "1 or more")
        cfg = self.configure()
        choose_backend(cfg.get("env_cfg", {}), processes)
        self.check(cfg)
        launch(arguments, processes)


@dataclass(kw_only=True)
class Training(Job):
    resume: str | None = None  # "auto" for the work folder's latest checkpoint
    auto_scale_lr: bool = False
    no_validate: bool = False
    loggers: Sequence[str] = ()

    def configure(self) -> Config:
        cfg = super().configure()
        if self.amp:
            cfg.optim_wrapper.type = "AmpOptimWrapper"
        if self.auto_scale_lr:
            if "base_batch_size" not in cfg.get("auto_scale_lr", {}):
                raise MMViTError(
                    "--auto-scale-lr needs auto_scale_lr.base_batch_size in the config."
                )
            cfg.auto_scale_lr.enable = True
        if self.loggers:
            visualizer = cfg.setdefault("visualizer", {"type": "Visualizer"})
            backends = visualizer.get("vis_backends") or [{"type": "LocalVisBackend"}]
            cfg.visualizer.vis_backends = [*backends, *({"type": LOGGERS[n]} for n in self.loggers)]
        if self.no_validate:
            cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
        if self.resume:
            source = latest_checkpoint(cfg.work_dir) if self.resume == "auto" else self.resume
            if source or not cfg.get("load_from"):
                cfg.resume, cfg.load_from = True, source
            else:  # the hosts would drop the weights that the config fine-tunes
                cfg.resume = False
                print(f"{cfg.work_dir} has no checkpoint; training starts afresh from load_from")
        return cfg

    def execute(self, runner: Any) -> Any:
        runner.train()
        return runner


@dataclass(kw_only=True)
class Evaluation(Job):
    checkpoint: str | Path
    out: str | None = None
    out_item: str | None = None
    show: bool = False
    show_dir: str | None = None
    wait_time: float = 2.0
    interval: int = 1
    tta: bool = False

    def configure(self) -> Config:
        cfg = super().configure()
        cfg.load_from, cfg.resume = str(self.checkpoint), False
        # Or a hook that asks for the iteration would make mmengine load the training set.
        cfg.train_dataloader = cfg.train_cfg = cfg.optim_wrapper = cfg.param_scheduler = None
        if self.amp:
            cfg.test_cfg.fp16 = True
        if self.show or self.show_dir:
            self._draw(cfg)
        if self.tta:
            _augment(cfg)
        if self.out and cfg.get("default_scope") == "mmseg":
            cfg.test_evaluator.output_dir = self.out
        elif self.out and self.out_item != "metrics":
            require(self.out.endswith((".pkl", ".pickle")), "--out", self.out, "a .pkl file")
        return cfg

    def _draw(self, cfg: Config) -> None:
        """Each host's hook has its own names for the same settings."""
        hook, scope = cfg.get("default_hooks", {}).get("visualization"), cfg.get("default_scope")
        require(hook, "default_hooks.visualization", hook, "set, for --show and --show-dir")
        hook.update(show=self.show, wait_time=self.wait_time, interval=self.interval)
        folder = self.show_dir and str(Path(self.show_dir).absolute())
        if scope == "mmpretrain":
            hook.update(enable=True, out_dir=folder)
        elif scope == "mmseg":
            hook.draw = True
            if folder:
                cfg.visualizer.save_dir = folder
        else:
            hook.update(draw=True, test_out_dir=folder)

    def execute(self, runner: Any) -> Any:
        scope = runner.cfg.get("default_scope")
        if self.out and scope == "mmdet":
            from mmdet.evaluation import DumpDetResults  # which compresses the masks

            runner.test_evaluator.metrics.append(DumpDetResults(self.out))
        elif self.out and scope != "mmseg" and self.out_item != "metrics":
            runner.test_evaluator.metrics.append(DumpResults(self.out))
        if self.amp and has_bfloat16():  # mmengine's loop takes autocast's default precision
            torch.set_autocast_dtype("cuda", torch.bfloat16)
        metrics = runner.test()
        if self.out and self.out_item == "metrics" and runner.rank == 0:
            dump(metrics, self.out)
        return metrics


def _augment(cfg: Config) -> None:
    """Test with the config's `tta_pipeline`, or else on each image and its mirror."""
    if "tta_model" not in cfg and any(s.get("mask_head") for s in sections(cfg.model)):
        raise MMViTError("mmdet cannot merge masks, so --tta is not available for this model.")
    for dataset in datasets(cfg, "test"):
        *steps, pack = copy.deepcopy(dataset["pipeline"])
        if "meta_keys" in pack:
            pack["meta_keys"] = (*pack["meta_keys"], "flip", "flip_direction")
        flips = [{"type": "RandomFlip", "prob": prob} for prob in (1.0, 0.0)]
        mirrored = [*steps, {"type": "TestTimeAug", "transforms": [flips, [pack]]}]
        dataset["pipeline"] = cfg.get("tta_pipeline", mirrored)
    merger = cfg.get("tta_model") or _FLIP_MERGERS[cfg.default_scope]
    cfg.model = {**merger, "module": cfg.model}
