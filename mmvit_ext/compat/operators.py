"""The entries of `mmcv._ext` that the recipes need, with mmcv 2.1's signatures.

As in mmcv, most write into a tensor that the caller made. Half precision is computed in float32.
"""

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from ..ops.precision import at_least_float32, no_autocast
from .stand_in import MissingOperatorError

_AVERAGE = 1  # mmcv's code for pool_mode="avg"


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = at_least_float32(boxes)
    if offset:  # legacy boxes include their last pixel
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.to(boxes.dtype), iou_threshold)


def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE:
        raise MissingOperatorError("roi_align_forward with pool_mode='max'")
    input = at_least_float32(input)
    size = (aligned_height, aligned_width)
    output.copy_(
        torch.ops.torchvision.roi_align(
            input, rois.to(input.dtype), spatial_scale, *size, sampling_ratio, aligned
        )
    )


def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    grad = at_least_float32(grad_output)
    sizes = (aligned_height, aligned_width, *grad_input.shape)
    grad_input.copy_(
        torch.ops.torchvision._roi_align_backward(
            grad, rois.to(grad.dtype), spatial_scale, *sizes, sampling_ratio, aligned
        )
    )


def _focal_terms(
    input: Tensor, target: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits signed so that larger is more correct, each entry's factor, and the signs.

    A target equal to the class count is background.
    """
    input = at_least_float32(input)
    positive = target[:, None] == torch.arange(input.shape[1], device=input.device)
    sign = positive.to(input.dtype) * 2 - 1
    factor = 0.5 + (alpha - 0.5) * sign  # alpha where positive, else 1 − alpha
    if weight.numel():
        factor = factor * F.pad(weight, (0, 1), value=1.0)[target, None]
    return input * sign, factor, sign


def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    with no_autocast(input):
        z, factor, _ = _focal_terms(input, target, weight, alpha)
        output.copy_(-factor * (-z).sigmoid().pow(gamma) * F.logsigmoid(z))


def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    z, factor, sign = _focal_terms(input, target, weight, alpha)
    miss = (-z).sigmoid()
    slope = miss.pow(gamma) * (gamma * z.sigmoid() * F.logsigmoid(z) - miss)
    grad_input.copy_(sign * factor * slope)
