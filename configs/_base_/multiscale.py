# DETR's augmentation, as in the Swin and DAT++ recipes: a random size, half the time after a crop.
resize = dict(
    type="RandomChoiceResize",
    scales=[(side, 1333) for side in range(480, 801, 32)],
    keep_ratio=True,
)
crop = [
    dict(resize, scales=[(400, 1333), (500, 1333), (600, 1333)]),
    dict(
        type="RandomCrop",
        crop_type="absolute_range",
        crop_size=(384, 600),
        allow_negative_crop=True,
    ),
]
multiscale_boxes = [
    dict(type="LoadImageFromFile"),
    dict(type="LoadAnnotations", with_bbox=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomChoice", transforms=[[resize], [*crop, resize]]),
    dict(type="PackDetInputs"),
]
multiscale_masks = multiscale_boxes.copy()
multiscale_masks[1] = dict(multiscale_boxes[1], with_mask=True)
del resize, crop
