"""The integration that the files beside this one add to."""

from ..integration import register_integration

TORCHVISION = register_integration("torchvision", versions="0.26 to 0.29")
stand_in = TORCHVISION.stand_in
DETECTION = "torchvision.models.detection"
