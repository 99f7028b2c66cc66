"""What the stages call their jobs and their figures, by which the page and the goals find them."""

ELAPSED, ON_GPU = CLOCKS = "elapsed", "on the GPU"
A_CALL = f"call, {ELAPSED}"  # A detector's one figure.

MANY_BOXES = "detops::batched_nms, 100,000 boxes"
CHANNELS_LAST = ", channels-last"
TORCHVISION, DECOMPOSITION = "torchvision", "decomposition"

MASK_RCNN, RETINANET, TRAINING = "Mask R-CNN", "RetinaNet", "Mask R-CNN's training step"
EAGER, STOCK, OURS = "eager", "stock", "detops"
GRAPHS, PACKAGE, PADDED = "detops, reduce-overhead", "detops, package", "detops, padded package"
