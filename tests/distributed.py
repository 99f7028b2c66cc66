"""A process group of this process alone, which is enough for Dynamo to treat a model as distributed."""

import contextlib

import pytest
import torch.distributed as dist


@contextlib.contextmanager
def one_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setattr(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)  # So that a small model has several buckets.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
