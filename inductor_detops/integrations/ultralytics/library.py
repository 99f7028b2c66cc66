"""The integration that the files beside this one add to. They import Ultralytics only while they stand in for it."""

from ..integration import register_integration

ULTRALYTICS = register_integration("ultralytics", versions="8.4.190")
stand_in = ULTRALYTICS.stand_in
MODEL = "ultralytics.engine.model:Model"
