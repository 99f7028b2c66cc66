"""The row for paste_masks."""

from .draw import geometry_dtypes, laid_out, other_dtype
from .table import OpInfo, upcast, wrong_dtype, wrong_shape


def _samples(draw, dtype):
    geometry = geometry_dtypes(dtype)
    for count, side, height, width, padding, layout, box_dtype in [
        (3, 4, 9, 11, 1, "contiguous", next(geometry)),
        (draw.integer(20, 30), 28, draw.integer(60, 90), draw.integer(100, 130), 1, "strided", next(geometry)),
        (draw.integer(6, 12), 7, draw.integer(33, 47), draw.integer(17, 31), 0, "offset", next(geometry)),
        (1, 14, draw.integer(20, 40), 64, 3, "channels_last", next(geometry)),
        (draw.integer(6, 12), 1, draw.integer(5, 9), draw.integer(3, 7), 2, "contiguous", other_dtype(dtype)),
        (0, 28, 10, 12, 1, "contiguous", next(geometry)),
    ]:
        masks, boxes = draw.uniform(count, 1, side, side), draw.rois(count, 1, height, width)[:, 1:]
        yield laid_out(masks, dtype, layout), laid_out(boxes, box_dtype, layout), height, width, padding


def _reference(masks, boxes, height, width, padding):
    from torchvision.models.detection.roi_heads import expand_boxes, expand_masks, paste_mask_in_image

    wide, boxes = upcast(masks, boxes)
    framed, growth = expand_masks(wide, padding)
    images = wide.new_zeros(len(masks), 1, height, width)
    for row, box in enumerate(expand_boxes(boxes.detach(), growth)):
        x1, y1, x2, y2 = box.trunc().tolist()
        # torchvision raises for most boxes that cover no pixel.
        if box.isfinite().all() and max(x1, 0) <= min(x2, width - 1) and max(y1, 0) <= min(y2, height - 1):
            images[row, 0] = paste_mask_in_image(framed[row, 0], box.long(), height, width)
    return images.to(masks.dtype)


def _faults(masks, boxes, *_):
    yield wrong_shape(0, "masks", masks[:, 0], "N,1,M,M")
    yield wrong_shape(0, "masks", masks.expand(-1, 2, -1, -1), "N,1,M,M")
    yield wrong_dtype(0, "masks", masks.long())
    yield wrong_shape(1, "boxes", boxes[1:], "3,4")
    yield wrong_shape(1, "boxes", boxes[:, 1:], "3,4")
    yield {4: -1}, "padding is -1, but must be at least 0"


OPS = (OpInfo("detops::paste_masks", _samples, _reference, _faults, (0,)),)
