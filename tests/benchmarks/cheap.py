"""Cases that take a moment. They are in a module of their own because each candidate's process imports it."""

import os
import time
from dataclasses import replace

import torch
from torch import nn
from torchvision.ops import nms

from benchmarks.work import inference


class OneLayerDetector(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 5, 96, stride=96)

    def forward(self, images):
        cells = self.layer(images[0][None])[0].flatten(1).T.float()
        boxes = cells[:, :4] + 100 * torch.arange(len(cells))[:, None] + torch.tensor([0, 0, 50, 50])
        keep = nms(boxes, cells[:, 4], 0.5)
        return [{"boxes": boxes[keep], "scores": cells[keep, 4], "labels": keep}]


def with_rival(behaviour):
    def forms():
        if behaviour == "raises":
            raise ValueError("no such kernel")
        if behaviour == "dies":
            os._exit(9)
        return {"slow": lambda: time.sleep(0.05) or torch.ones(3), "quick": lambda: torch.ones(size)}

    size = 4 if behaviour == "is wrong" else 3
    return replace(inference(torch.exp, torch.rand(3)), rivals={"fill": forms})


def no_model():
    raise OSError("no photograph")
