# The authors' recipe. Their box heads have four convolutions and a GIoU loss.
_base_ = ["../_base_/cascade_coco.py", "../_base_/multiscale.py"]

box_head = dict(
    type="Shared4Conv1FCBBoxHead",
    norm_cfg=dict(type="SyncBN"),
    reg_class_agnostic=False,
    reg_decoded_bbox=True,
    loss_bbox=dict(type="GIoULoss", loss_weight=10.0),
)
stages = _base_.model.roi_head.bbox_head
for index in range(3):
    stages[index] = {**stages[index], **box_head}
del stages, index

model = dict(
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.DATPlusPlus",
        arch="tiny",
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://datpp_tiny"),
    ),
    neck=dict(in_channels=[64, 128, 256, 512]),
)

train_dataloader = dict(dataset=dict(pipeline=_base_.multiscale_masks))
batch_plan = dict(global_batch=64, min_norm_batch=2)  # BatchNorm sees 512 RoIs of each image
auto_scale_lr = dict(base_batch_size=64)
train_cfg = dict(max_epochs=36)
param_scheduler = _base_.param_scheduler
param_scheduler[1].milestones = [27, 33]
param_scheduler[0].end = 500

no_decay = ["norm", "rpe_table"]
optim_wrapper = dict(
    optimizer=dict(lr=4e-4),
    paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}),
)
