_base_ = [
    "mmdet::_base_/models/cascade-mask-rcnn_r50_fpn.py",
    "mmdet::_base_/datasets/coco_instance.py",
    "./coco_1x.py",
]

val_evaluator = dict(type="mmvit_ext.CocoMetric")
test_evaluator = val_evaluator
