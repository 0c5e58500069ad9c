_base_ = "./datpp_tiny_imagenet.py"

model = dict(backbone=dict(arch="base", drop_path_rate=0.7))
