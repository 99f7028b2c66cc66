"""The integration that the files beside this one add to. They import detectron2 only while they stand in for it."""

from ..integration import register_integration

DETECTRON2 = register_integration("detectron2", versions="0.6, at commit 02b5c4e")
stand_in = DETECTRON2.stand_in
MODELING = "detectron2.modeling"
