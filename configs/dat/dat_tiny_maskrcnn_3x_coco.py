_base_ = ["../dat_maskrcnn_coco.py", "../_base_/multiscale.py"]

train_dataloader = dict(dataset=dict(pipeline=_base_.multiscale_masks))
train_cfg = dict(max_epochs=36)
param_scheduler = _base_.param_scheduler
param_scheduler[1].milestones = [27, 33]
