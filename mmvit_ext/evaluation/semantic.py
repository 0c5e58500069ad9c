"""mIoU and accuracy of semantic segmentation."""

from typing import Any

import numpy as np
import torch
from mmseg.evaluation import IoUMetric as HostIoUMetric
from torch import Tensor

from ..errors import MMViTError


class IoUMetric(HostIoUMetric):
    """mmseg's metric with exact pixel counts, and unrounded. Scores are percentages."""

    def __init__(self, **options: Any) -> None:
        # "gpu" means "through the process group", under gloo too, and needs no shared folder.
        super().__init__(**{"collect_device": "gpu", **options})
        self.protocol = {"name": "mIoU", "ignore_index": self.ignore_index}

    @staticmethod
    def intersect_and_union(
        pred_label: Tensor, label: Tensor, num_classes: int, ignore_index: int
    ) -> tuple[Tensor, ...]:
        """mmseg 1.2 counts in float32, which stops at 2²⁴, and passes over unknown labels."""
        scored = label != ignore_index
        predicted, truth = pred_label[scored].long(), label[scored].long()
        both, predictions, truths = (
            torch.bincount(x, minlength=num_classes).cpu().double()
            for x in (truth[predicted == truth], predicted, truth)
        )
        if (seen := max(len(predictions), len(truths))) > num_classes:
            source = "mask" if len(truths) > num_classes else "prediction"
            raise MMViTError(
                f"A {source} has label {seen - 1}, but there are {num_classes} classes."
            )
        return both, predictions + truths - both, predictions, truths

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        if not super().compute_metrics(results):  # which logs the table by class
            return {}
        totals = (sum(areas) for areas in zip(*results, strict=True))
        scores = self.total_area_to_metrics(*totals, self.metrics, self.nan_to_num, self.beta)
        return {
            name if name == "aAcc" else f"m{name}": float(np.nanmean(values) * 100)
            for name, values in scores.items()
        }
