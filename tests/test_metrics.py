import json

import numpy as np
import pytest
import torch
from mmdet.datasets import CocoDataset
from support import REAL_DATA, needs_real_data

import mmvit_ext


def score_boxes(truth, found, classes, image_ids=None, **options):
    data = json.loads(truth.read_text())
    labels = {category["id"]: i for i, category in enumerate(data["categories"])}
    metric = mmvit_ext.CocoMetric(str(truth), **options)
    metric.dataset_meta = {"classes": classes}
    image_ids = image_ids or [image["id"] for image in data["images"]]
    for image_id in image_ids:
        mine = [result for result in found if result["image_id"] == image_id]
        boxes = torch.tensor([r["bbox"] for r in mine], dtype=torch.float64).view(-1, 4)
        instances = {
            "bboxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1),
            "scores": torch.tensor([r.get("score", 1.0) for r in mine], dtype=torch.float64),
            "labels": torch.tensor([labels[r["category_id"]] for r in mine]),
        }
        metric.process({}, [{"img_id": image_id, "ori_shape": (1, 1), "pred_instances": instances}])
    return metric.evaluate(len(image_ids))


@needs_real_data
def test_box_ap_is_the_official_one_unrounded():
    folder = REAL_DATA / "coco_eval"
    found = json.loads((folder / "detr_sam/results.bbox.json").read_text())
    metrics = score_boxes(folder / "detr_sam/gt.json", found, CocoDataset.METAINFO["classes"])
    expected = json.loads((folder / "expected.json").read_text())["detr_sam"]["bbox"]
    assert list(metrics.values()) == pytest.approx(expected[:6], abs=1e-6)


def test_a_subset_no_detections_and_a_foreign_image(shapes):
    truth, classes = (
        shapes / "coco/annotations/instances_val2017.json",
        ("disc", "square", "triangle"),
    )
    perfect = json.loads(truth.read_text())["annotations"]
    assert score_boxes(truth, perfect, classes, [1, 2])["coco/bbox_mAP"] == pytest.approx(1)
    discs = [a for a in perfect if a["category_id"] == 1]
    by_class = score_boxes(truth, discs, classes, classwise=True)
    assert [round(by_class[f"coco/{name}_precision"]) for name in classes] == [1, 0, 0]
    assert score_boxes(truth, [], classes)["coco/bbox_mAP"] == 0
    with pytest.raises(mmvit_ext.MMViTError, match="id 99"):
        score_boxes(truth, perfect, classes, [1, 99])


def score_masks(pairs, classes):
    metric = mmvit_ext.IoUMetric()
    metric.dataset_meta = {"classes": list(map(str, range(classes)))}
    for found, truth in pairs:
        metric.process({}, [{"pred_sem_seg": {"data": found}, "gt_sem_seg": {"data": truth}}])
    return metric.evaluate(len(pairs))


def test_miou_equals_a_direct_count():
    found, truth = torch.randint(4, (2, 3, 20, 30))
    truth[:, :5] = 255
    a, b = found[:, 5:], truth[:, 5:]
    ious = [int(((a == c) & (b == c)).sum()) / int(((a == c) | (b == c)).sum()) for c in range(4)]
    metrics = score_masks(list(zip(found, truth, strict=True)), 6)
    assert metrics["mIoU"] == pytest.approx(100 * np.mean(ious), abs=1e-10)
    with pytest.raises(mmvit_ext.MMViTError, match="mask has label 3, but there are 3"):
        score_masks([(found[0] * 0, truth[0])], 3)


def test_counts_stay_exact_past_two_to_the_24():
    truth = torch.zeros(5000, 5000, dtype=torch.uint8)
    truth[:1000] = 1
    assert score_masks([(truth * 0, truth)], 2)["aAcc"] == pytest.approx(80)
