_base_ = "../pvig/pvig_small_imagenet.py"

model = dict(backbone=dict(type="mmvit_ext.ViG"))
