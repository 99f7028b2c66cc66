"""A user's module of detectors that export in a moment, most of them with one fault."""

import torch
from torch import nn
from torchvision.ops import nms


class Whole(nn.Module):
    """Finds the whole picture, once for each class."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(3, 4)

    def forward(self, images):
        (image,) = images
        scores = self.scores(image.mean((1, 2))).sigmoid()
        return [{"boxes": scores[:, None] * torch.tensor([0, 0, 90, 60]), "scores": scores, "labels": torch.arange(4)}]


class Grid(nn.Module):
    """Twelve boxes through NMS, with a classifier where an R-CNN has it."""

    def __init__(self, num_classes):
        super().__init__()
        predictor = nn.ModuleDict({"cls_score": nn.Linear(3, num_classes)})
        self.roi_heads = nn.ModuleDict({"box_predictor": predictor})

    def forward(self, images):
        colours = nn.functional.interpolate(images[0][None], (4, 6), mode="bilinear")[0].flatten(1).T
        scores, labels = self.roi_heads.box_predictor.cls_score(colours).softmax(1).max(1)
        boxes = 5.0 * (torch.arange(24)[:, None] // 2) + torch.tensor([0, 0, 8, 8])
        keep = nms(boxes, scores, 0.5)
        return [{"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}]


class RightAtOneSize(Whole):
    """Exported, it is right for the example's landscape pictures only."""

    def forward(self, images):
        (found,) = super().forward(images)
        if torch.compiler.is_compiling():
            found["boxes"] = found["boxes"] + (images[0].shape[1] - 480) / 2
        return [found]


class Branching(Whole):
    def forward(self, images):
        return super().forward(images if images[0].sum() > 0 else [-images[0]])


class OnlyInTheDark(Whole):
    def forward(self, images):
        (found,) = super().forward(images)
        keep = (images[0].mean() < 0.1).expand(4).nonzero()[:, 0]
        return [{key: value[keep] for key, value in found.items()}]


class WithLandmarks(Whole):
    """Its keypoints have no visibility, and its masks are not of the picture's size."""

    def forward(self, images):
        (found,) = super().forward(images)
        return [{**found, "keypoints": found["boxes"].view(4, 2, 2), "masks": found["scores"].expand(4, 4, 4)}]


class WithAngles(Whole):
    def forward(self, images):
        (found,) = super().forward(images)
        return [{**found, "boxes": nn.functional.pad(found["boxes"], (0, 1))}]


class ReadsAFile(Whole):
    def forward(self, images):
        if torch.compiler.is_compiling():
            open("classes.txt").close()
        return super().forward(images)


class Classifier(Whole):
    def forward(self, images):
        return super().forward(images)[0]["scores"]


class Tunable(nn.Module):
    """Twelve boxes for each image, through all three thresholds. Its masks are the red of the image itself."""

    def __init__(self):
        super().__init__()
        self.score_thresh, self.nms_thresh, self.max_det = 0.1, 0.7, 11

    def forward(self, images):
        return [self.detect(image) for image in images]

    def detect(self, image):
        scores = nn.functional.interpolate(image[None], (2, 2), mode="bilinear").flatten()
        boxes = 2.0 * torch.arange(12)[:, None] + torch.tensor([0, 0, 12, 12])
        (rows,) = torch.where(scores > self.score_thresh)
        keep = rows[nms(boxes[rows], scores[rows], self.nms_thresh)][: self.max_det]
        masks = scores[keep, None, None, None] * image[:1]
        return {"boxes": boxes[keep], "scores": scores[keep], "labels": keep, "masks": masks}


class WrongInABatch(Tunable):
    def forward(self, images):
        first, *others = super().forward(images)
        return [first, *({**found, "boxes": found["boxes"] + 9 * torch.compiler.is_compiling()} for found in others)]


class WrongForOtherOverlaps(Tunable):
    def detect(self, image):
        found = super().detect(image)
        return {**found, "boxes": found["boxes"] + 9 * (self.nms_thresh - 0.7) * torch.compiler.is_compiling()}
