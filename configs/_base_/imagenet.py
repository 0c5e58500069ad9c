# mmpretrain's Swin-T recipe: 300 epochs of AdamW at 1024 images an update. A backbone that is given
# `num_classes` holds its own classifier, so the head here adds only the loss.
_base_ = [
    "mmpretrain::_base_/datasets/imagenet_bs64_swin_224.py",
    "mmpretrain::_base_/schedules/imagenet_bs1024_adamw_swin.py",
    "mmpretrain::_base_/default_runtime.py",
    "./runner.py",
]

model = dict(
    type="ImageClassifier",
    backbone=dict(num_classes=1000),
    head=dict(
        type="ClsHead",
        loss=dict(type="LabelSmoothLoss", label_smooth_val=0.1, num_classes=1000, mode="original"),
    ),
    train_cfg=dict(augments=[dict(type="Mixup", alpha=0.8), dict(type="CutMix", alpha=1.0)]),
)

batch_plan = dict(global_batch=1024, min_norm_batch=64)
# Vectors (biases, norms and gates) take no weight decay; each family names its tables.
optim_wrapper = dict(paramwise_cfg=dict(_delete_=True, flat_decay_mult=0))
