"""COCO box and mask AP."""

import contextlib
import io
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.evaluation import CocoMetric as HostCocoMetric
from mmengine.fileio import load
from mmengine.logging import print_log
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ..errors import MMViTError, require

_STATISTICS = ("mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l")


class CocoMetric(HostCocoMetric):
    """mmdet's metric under the official protocol, and unrounded.

    It scores the images that were run, so a subset is not charged for the rest, and a model that
    detects nothing scores zero. Results travel between ranks without a shared folder.
    """

    def __init__(
        self,
        ann_file: str,
        metric: str | list[str] = "bbox",
        classwise: bool = False,
        format_only: bool = False,
        outfile_prefix: str | None = None,
        backend_args: dict[str, Any] | None = None,
        prefix: str | None = None,
        **other: Any,
    ) -> None:
        if other:
            raise MMViTError(
                f"mmvit_ext.CocoMetric keeps the official protocol and has no {', '.join(other)}. "
                "For that, set the evaluator's type to mmdet's own CocoMetric."
            )
        kinds = [metric] if isinstance(metric, str) else list(metric)
        require(set(kinds) <= {"bbox", "segm"}, "metric", metric, "'bbox', 'segm' or both")
        super().__init__(
            ann_file,
            kinds,
            classwise,
            format_only=format_only,
            outfile_prefix=outfile_prefix,
            backend_args=backend_args,
            collect_device="gpu",  # means "through the process group", under gloo too
            prefix=prefix,
        )
        self.ann_file = ann_file
        self.protocol = {"name": "COCO", "types": kinds, "max_detections": 100}

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        predictions = [prediction for _, prediction in results]
        image_ids = [prediction["img_id"] for prediction in predictions]
        if unknown := set(image_ids) - set(self._coco_api.imgs):
            raise MMViTError(
                f"{self.ann_file} does not list {len(unknown)} of the images that were run, such "
                f"as id {min(unknown)}. Give the evaluator and the data set the same ann_file."
            )
        self.cat_ids = self._coco_api.get_cat_ids(cat_names=self.dataset_meta["classes"])
        if any((prediction["labels"] >= len(self.cat_ids)).any() for prediction in predictions):
            raise MMViTError(
                f"The model predicts more classes than the {len(self.cat_ids)} that "
                f"{self.ann_file} shares with the data set's metainfo. Set metainfo.classes to "
                "the file's category names, and each head's num_classes to their number."
            )
        metrics: dict[str, float] = {}
        with tempfile.TemporaryDirectory() as scratch:
            files = self.results2json(predictions, self.outfile_prefix or str(Path(scratch, "r")))
            for kind in [] if self.format_only else self.metrics:
                require(kind in files, "metric", kind, "'bbox' for a model without masks")
                metrics |= self._score(kind, load(files[kind]), image_ids)
        return metrics

    def _score(self, kind: str, found: list[Any], image_ids: list[int]) -> dict[str, float]:
        if kind == "segm":  # or pycocotools would take each mask's area from its box
            found = [{k: v for k, v in result.items() if k != "bbox"} for result in found]
        with contextlib.redirect_stdout(io.StringIO()):
            scorer = COCOeval(
                self._coco_api, self._coco_api.loadRes(found) if found else COCO(), kind
            )
            scorer.params.catIds, scorer.params.imgIds = self.cat_ids, image_ids
            scorer.evaluate()
            scorer.accumulate()
        with contextlib.redirect_stdout(io.StringIO()) as summary:
            scorer.summarize()
        print_log(f"{kind} on {len(image_ids)} images:\n{summary.getvalue()}", "current")
        metrics = {f"{kind}_{name}": float(scorer.stats[i]) for i, name in enumerate(_STATISTICS)}
        for i, category in enumerate(scorer.params.catIds if self.classwise else []):
            precision = scorer.eval["precision"][:, :, i, 0, -1]
            score = float(precision.mean()) if precision.min() >= 0 else np.nan
            metrics[f"{self._coco_api.cats[category]['name']}_precision"] = score
        return metrics
