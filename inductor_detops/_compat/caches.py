"""The caches that keep compiled graphs from one process to the next."""

from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor.codecache import FxGraphCache
from torch.utils._filelock import FileLock
