"""The training data, one update at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, count, cycle, islice
from typing import Any, TypeVar

from mmengine.logging import print_log
from torch.utils.data import DataLoader

from ..errors import MMViTError
from ..ops.tiling import ceil_div
from .plan import Plan

T = TypeVar("T")
_LOADER_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, size)), [])


class _Indices:
    """This rank's batches of indices, drawn from the config's own sampler."""

    def __init__(self, loader: DataLoader[Any], plan: Plan | None, endless: bool) -> None:
        self.batches: Any = loader.batch_sampler
        self.sampler: Any = getattr(self.batches, "sampler", None)
        self.plan, self.endless = plan, endless
        self.epoch = self.finished = 0

    def __len__(self) -> int:
        """An epoch's batches. Under a plan they are topped up to a whole number of updates."""
        if self.plan is None:
            return len(self.batches)
        share = self.plan.device_batch * self.plan.accumulation
        return ceil_div(len(self.sampler), share) * self.plan.accumulation

    def _pass(self, epoch: int) -> Iterable[list[int]]:
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        return self.batches

    def __iter__(self) -> Iterator[list[int]]:
        passes = map(self._pass, count()) if self.endless else cycle([list(self._pass(self.epoch))])
        batches: Iterator[list[int]] = chain.from_iterable(passes)
        if self.plan:
            batches = _chunks(chain.from_iterable(batches), self.plan.device_batch)
        return islice(batches, self.finished, None if self.endless else len(self))


class Feed(DataLoader[Any]):
    """A loader whose items are updates, each a list of batches. Its length counts updates too."""

    def __init__(self, loader: DataLoader[Any], plan: Plan | None, endless: bool) -> None:
        if not len(loader):
            raise MMViTError("The training set is empty. Check its classes, filters and suffixes.")
        if plan and not endless and len(loader) < plan.accumulation:
            plan = replace(plan, accumulation=len(loader))
            print_log(
                f"The whole training set is less than one update, so an update takes "
                f"{plan.global_batch} images",
                "current",
            )
        self.indices = _Indices(loader, plan, endless)
        self.accumulation = plan.accumulation if plan else 1
        options = {name: getattr(loader, name) for name in _LOADER_OPTIONS}
        super().__init__(loader.dataset, batch_sampler=self.indices, **options)

    def seek(self, epoch: int = 0, updates: int = 0) -> None:
        """Start the next pass after `updates` updates of `epoch`, without loading those."""
        self.indices.epoch, self.indices.finished = epoch, updates * self.accumulation

    def __len__(self) -> int:
        return len(self.indices) // self.accumulation

    def __iter__(self) -> Any:
        # A generator, so that no worker starts before the first update is asked for.
        yield from _chunks(super().__iter__(), self.accumulation)
