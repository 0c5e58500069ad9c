# The Model Garden's recipe for MaxViT-T at 640 px, on mmdet's stock heads.
_base_ = "../_base_/cascade_coco.py"

size, updates, warm_up, lr = (640, 640), 90_000, 6_000, 2e-3
strides = [8, 16, 32, 64, 128]
levels = dict(featmap_strides=strides, finest_scale=112)
model = dict(
    data_preprocessor=dict(pad_size_divisor=640),
    backbone=dict(
        _delete_=True,
        type="mmvit_ext.MaxViT",
        arch="tiny",
        out_indices=(1, 2, 3),
        partition_size=20,
        norm_cfg=dict(type="SyncBN"),
        drop_path_rate=0.7,
        init_cfg=dict(type="Pretrained", checkpoint="mmvit://maxvit_tiny"),
    ),
    neck=dict(
        in_channels=[128, 256, 512], add_extra_convs="on_output", norm_cfg=dict(type="SyncBN")
    ),
    rpn_head=dict(
        anchor_generator=dict(
            scales=None, octave_base_scale=3, scales_per_octave=3, strides=strides
        )
    ),
    roi_head=dict(bbox_roi_extractor=levels, mask_roi_extractor=levels),
)

train_pipeline = [
    *_base_.train_pipeline[:2],
    dict(type="RandomResize", scale=size, ratio_range=(0.1, 2.5), keep_ratio=True),
    dict(type="RandomCrop", crop_size=size, recompute_bbox=True, allow_negative_crop=True),
    dict(type="FilterAnnotations", min_gt_bbox_wh=(1e-2, 1e-2)),
    *_base_.train_pipeline[3:],
]
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = size
train_dataloader = dict(
    sampler=dict(type="InfiniteSampler"), batch_sampler=None, dataset=dict(pipeline=train_pipeline)
)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

batch_plan = dict(global_batch=256, min_norm_batch=8)
auto_scale_lr = dict(base_batch_size=256)
train_cfg = dict(_delete_=True, by_epoch=False, max_iters=updates, val_interval=5000)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.001, by_epoch=False, end=warm_up),
    dict(type="CosineAnnealingLR", eta_min_ratio=0.03, by_epoch=False, begin=warm_up, end=updates),
]
custom_hooks = [dict(type="EMAHook", momentum=2e-4, priority="ABOVE_NORMAL")]
default_hooks = dict(checkpoint=dict(by_epoch=False, interval=5000))
log_processor = dict(by_epoch=False)

no_decay = ["norm", "relative_position_bias_table"]
optim_wrapper = dict(
    optimizer=dict(lr=lr, weight_decay=1e-4),
    paramwise_cfg=dict(custom_keys={key: dict(decay_mult=0) for key in no_decay}),
)
