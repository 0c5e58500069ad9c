# The demo's segmentor: the ADE20K recipe, narrowed to learn the generated shapes on a CPU.
_base_ = "../dat_upernet_ade20k.py"

model = dict(
    data_preprocessor=dict(size=(96, 128)),
    backbone=dict(arch="nano", drop_path_rate=0.0, init_cfg=None),
    decode_head=dict(in_channels=[32, 64, 128, 256], channels=32, num_classes=5),
    auxiliary_head=dict(in_channels=128, channels=32, num_classes=5),
)

dataset = dict(
    type="BaseSegDataset",
    reduce_zero_label=True,
    metainfo=dict(
        classes=("stripes", "checks", "disc", "square", "triangle"),
        palette=[[40, 40, 40], [230, 230, 230], [220, 20, 60], [0, 170, 60], [30, 80, 255]],
    ),
)
kept = ["LoadImageFromFile", "LoadAnnotations", "RandomFlip", "PackSegInputs"]
train_pipeline = [step for step in _base_.train_pipeline if step["type"] in kept]
test_pipeline = [step for step in _base_.test_pipeline if step["type"] in kept]
loader = dict(num_workers=0, persistent_workers=False)
train_dataloader = dict(batch_size=8, dataset=dict(pipeline=train_pipeline, **dataset), **loader)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline, **dataset), **loader)
test_dataloader = val_dataloader

batch_plan = dict(global_batch=8)
randomness = dict(seed=0)
train_cfg = dict(max_iters=200, val_interval=50)
optim_wrapper = dict(
    optimizer=dict(lr=1e-3), paramwise_cfg=dict(custom_keys=dict(conv_seg=dict(lr_mult=20)))
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, by_epoch=False, begin=0, end=15),
    dict(type="PolyLR", eta_min=0.0, power=1.0, by_epoch=False, begin=15, end=200),
]
