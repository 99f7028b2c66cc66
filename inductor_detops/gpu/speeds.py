"""How each kernel's speed compares with its fallback's, as measured on a card of each architecture."""

import torch

# By architecture and op, the fallback's time over the kernel's. `make gpu-report` prints the entry for its card.
SPEED_UPS: dict[str, dict[str, float]] = {}


def architecture(device: torch.device) -> str:
    """As Triton names it, such as ``sm_90`` or ``gfx942``. An XPU goes by its model."""
    card = torch.get_device_module(device).get_device_properties(device)
    if device.type != "cuda":
        return card.name
    return card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"


def slowness(kernel: str, device: torch.device) -> str | None:
    """Says so if the kernel was measured to be slower than its fallback."""
    speed_up = SPEED_UPS.get(architecture(device), {}).get(kernel, 1.0)
    if speed_up >= 1:
        return None
    return f"on {architecture(device)} its Triton kernel has {speed_up:.2f} times the speed of the fallback"
