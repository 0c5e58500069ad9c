# The demo's detector: the COCO recipe, narrowed to learn the generated shapes on a CPU.
_base_ = "../dat_maskrcnn_coco.py"

width = 32
model = dict(
    backbone=dict(arch="nano", drop_path_rate=0.0, init_cfg=None),
    neck=dict(in_channels=[32, 64, 128, 256], out_channels=width),
    rpn_head=dict(in_channels=width, feat_channels=width, anchor_generator=dict(scales=[4])),
    roi_head=dict(
        bbox_roi_extractor=dict(out_channels=width, finest_scale=16),
        bbox_head=dict(in_channels=width, fc_out_channels=128, num_classes=3),
        mask_roi_extractor=dict(out_channels=width, finest_scale=28),
        mask_head=dict(in_channels=width, conv_out_channels=width, num_convs=2, num_classes=3),
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=64)),
        rpn_proposal=dict(nms_pre=100, max_per_img=60),
        rcnn=dict(sampler=dict(num=32)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=100, max_per_img=60), rcnn=dict(max_per_img=20)),
)

metainfo = dict(
    classes=("disc", "square", "triangle"), palette=[(220, 20, 60), (0, 170, 60), (30, 80, 255)]
)
train_pipeline = [step for step in _base_.train_pipeline if step["type"] != "Resize"]
test_pipeline = _base_.test_pipeline
test_pipeline[1]["scale"] = (128, 96)
loader = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(
    batch_size=4, dataset=dict(metainfo=metainfo, pipeline=train_pipeline), **loader
)
val_dataloader = dict(dataset=dict(metainfo=metainfo, pipeline=test_pipeline), **loader)
test_dataloader = val_dataloader

batch_plan = dict(global_batch=4)
randomness = dict(seed=0)
train_cfg = dict(max_epochs=5)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=30),
    dict(type="MultiStepLR", by_epoch=True, milestones=[4], gamma=0.1),
]
default_hooks = dict(checkpoint=dict(interval=5))
