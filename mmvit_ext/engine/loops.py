"""Training loops whose iterations are updates.

mmengine 0.10 counts each accumulated step as an iteration, so accumulation shortens a schedule
and lets a checkpoint fall inside an update. Here hooks run once for each update.
"""

from typing import Any

from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop

from ..registry import LOOPS
from .feed import Feed
from .plan import Plan


def _feed(runner: Any, dataloader: Any, plan: Plan | None, endless: bool) -> Feed:
    by_rank = runner._randomness_cfg.get("diff_rank_seed", False)
    return Feed(runner.build_dataloader(dataloader, runner.seed, by_rank), plan, endless)


def _start_accumulating(loop: Any) -> None:
    """Have the optimiser wrapper scale the loss, and step and synchronise once an update."""
    if (steps := loop.dataloader.accumulation) > 1:
        wrapper = loop.runner.optim_wrapper
        wrapper._accumulative_counts = steps
        wrapper.initialize_count_status(
            loop.runner.model, loop.iter * steps, loop.max_iters * steps
        )


def _update(loop: Any, index: int, batches: list[Any]) -> None:
    runner = loop.runner
    runner.call_hook("before_train_iter", batch_idx=index, data_batch=batches[0])
    logs = [runner.model.train_step(batch, optim_wrapper=runner.optim_wrapper) for batch in batches]
    outputs = logs[0]
    if len(logs) > 1:  # a head leaves a term out of a batch that has nothing for it
        terms = {name: [log[name] for log in logs if name in log] for log in logs for name in log}
        outputs = {name: sum(values) / len(values) for name, values in terms.items()}
    runner.call_hook("after_train_iter", batch_idx=index, data_batch=batches[0], outputs=outputs)
    loop._iter += 1


@LOOPS.register_module()
class EpochLoop(EpochBasedTrainLoop):
    def __init__(self, runner: Any, dataloader: Any, plan: Plan, **options: Any) -> None:
        super().__init__(runner, _feed(runner, dataloader, plan, endless=False), **options)

    def run(self) -> Any:
        _start_accumulating(self)
        return super().run()

    def run_epoch(self) -> None:
        # A checkpoint from the middle of an epoch continues there.
        self._finished = self.iter - self.epoch * len(self.dataloader)
        self.dataloader.seek(self.epoch, self._finished)
        super().run_epoch()

    def run_iter(self, idx: int, data_batch: Any) -> None:
        _update(self, self._finished + idx, data_batch)


@LOOPS.register_module()
class IterLoop(IterBasedTrainLoop):
    """Also resumes at once, where mmengine 0.10.7 loads and discards every finished batch."""

    def __init__(self, runner: Any, dataloader: Any, plan: Plan | None, **options: Any) -> None:
        super().__init__(runner, _feed(runner, dataloader, plan, endless=True), **options)

    def run(self) -> Any:
        runner = self.runner
        _start_accumulating(self)
        self.dataloader.seek(updates=self.iter)
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        while self.iter < self.max_iters and not self.stop_training:
            runner.model.train()
            _update(self, self.iter, next(self.dataloader_iterator))
            self._decide_current_val_interval()
            due = self.iter % self.val_interval == 0 or self.iter == self.max_iters
            if due and self.iter >= self.val_begin and runner.val_loop is not None:
                runner.val_loop.run()
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model
