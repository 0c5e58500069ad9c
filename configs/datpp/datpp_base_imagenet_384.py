# The authors' fine-tuning at 384 px, and the config of mmvit://datpp_base.384.
_base_ = "./datpp_base_imagenet.py"

model = dict(
    backbone=dict(
        drop_path_rate=0.6, init_cfg=dict(type="Pretrained", checkpoint="mmvit://datpp_base")
    )
)

train_pipeline = _base_.train_pipeline
train_pipeline[1].scale = 384
load, squash, crop, pack = _base_.test_pipeline
test_pipeline = [load, dict(squash, scale=(384, 384)), pack]
del load, squash, crop, pack
train_dataloader = dict(batch_size=24, dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

# Their rates are stated for 512 images, so that is the batch here.
batch_plan = dict(global_batch=512)
auto_scale_lr = dict(base_batch_size=512)
optim_wrapper = dict(optimizer=dict(lr=2e-5, weight_decay=1e-8))
train_cfg = dict(max_epochs=30)
param_scheduler = [dict(type="CosineAnnealingLR", eta_min=2e-7, convert_to_iter_based=True)]
