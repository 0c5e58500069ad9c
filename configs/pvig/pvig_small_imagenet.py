_base_ = "../_base_/imagenet.py"

model = dict(backbone=dict(type="mmvit_ext.PyramidViG", arch="small", drop_path_rate=0.1))
data_preprocessor = dict(mean=[127.5] * 3, std=[127.5] * 3)

train_dataloader = dict(batch_size=128, sampler=dict(type="RepeatAugSampler"))
test_pipeline = _base_.test_pipeline
test_pipeline[1].scale = 248
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

optim_wrapper = dict(optimizer=dict(lr=2e-3))
custom_hooks = [dict(type="EMAHook", momentum=4e-5, priority="ABOVE_NORMAL")]
