"""What Inductor makes of this machine."""


def cache_folder() -> str:
    """Creates it, as Inductor would. Importing Inductor already does, so this is where a bad folder raises."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def vector_instructions() -> str | None:
    """The widest set that both the CPU and the C++ compiler have."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    isa = pick_vec_isa()
    return f"{isa} ({isa.bit_width()} bits)" if isa else None
