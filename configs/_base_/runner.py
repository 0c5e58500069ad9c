# Supplies mmcv's operators where they are missing, and selects our runner, also under the hosts'
# own tools.
custom_imports = dict(imports=["mmvit_ext"])
runner_type = "mmvit_ext.Runner"
