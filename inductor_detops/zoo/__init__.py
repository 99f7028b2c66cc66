"""Internal: torchvision's detectors, pictures to run them on, and a way to compare what they find."""
