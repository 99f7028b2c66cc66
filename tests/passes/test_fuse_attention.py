"""Deformable attention is recognised in its spellings with ``grid_sample``, and nothing else is."""

import operator

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import inductor_detops
from inductor_detops.activation.inductor_hooks import run_passes
from inductor_detops.passes.fuse_attention import fuse_attention
from tests.compiling import run_and_list_kernels
from tests.paths import Call
from tests.samples import assert_matches
from tests.samples.draw import Draw


def inputs(points=(2, 2)):
    draw = Draw(0)
    maps = [draw.normal(4, 3, *size) for size in ((5, 7), (3, 1))]
    grids = [draw.normal(4, 6, count, 2) for count in points]
    return [each.float() for each in (*maps, *grids, draw.uniform(4, 1, 6, sum(points)))]


def sampled(given, **options):
    return [F.grid_sample(given[i], given[2 + i], **{"align_corners": False, **options}) for i in range(2)]


def stacked(*given):
    return (torch.stack(sampled(given), dim=-2).flatten(-2) * given[4]).sum(-1).view(2, 6, 6)


def joined(*given, **options):
    return torch.sum(given[4] * torch.cat(sampled(given, **options), 3), dim=3)


def changed_meanwhile(change, first, *rest):
    first = first.clone()
    samples = sampled((first, *rest))
    change(first)
    return (torch.cat(samples, -1) * rest[3]).sum(-1) + first.sum()


@torch.library.custom_op("attention_test::bump", mutates_args=["maps"])
def bump(maps: torch.Tensor) -> None:
    maps += 1


@torch.library.custom_op("attention_test::grid_sample", mutates_args=[])
def namesake(maps: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
    return 2 * F.grid_sample(maps, grid, align_corners=False)


namesake.register_fake(lambda maps, grid: F.grid_sample(maps, grid, align_corners=False))


def sampled_with_no_gradient(*given):
    with torch.no_grad():
        samples = sampled(given)
    return (torch.cat(samples, -1) * given[4]).sum(-1)


def squared(*given):
    samples = torch.cat(sampled((given[0][:, :1], given[1][:, :1], *given[2:])), -1)
    return (samples * samples).sum(-1)


def forward_derivative(*given):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(joined(*given[:4], forward_ad.make_dual(given[4], given[4].cos()))).tangent


def read_twice(*given):
    samples = sampled(given)
    return (torch.cat(samples, -1) * given[4]).sum(-1) + samples[0].sum()


def is_fused(function, given, **options):
    """The result must be right either way."""
    graphs = []

    def backend(module, _):
        run_passes([fuse_attention], inductor_detops.Settings(), module)
        graphs.append(module.code)
        return module

    torch.compiler.reset()
    assert_matches(torch.compile(function, backend=backend, fullgraph=True, **options)(*given), function(*given))
    assert ("ms_deform_attn" in graphs[0]) != ("grid_sample" in graphs[0])
    return "ms_deform_attn" in graphs[0]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("function", "points"), [(stacked, (2, 2)), (joined, (2, 2)), (joined, (1, 3))])
def test_each_spelling(function, points, dynamic):
    assert is_fused(function, inputs(points), dynamic=dynamic)


def test_under_autocast():
    given = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        assert is_fused(stacked, [given[0].bfloat16(), given[1].bfloat16(), *given[2:]])


def test_an_exported_graph():
    module = torch.export.export(Call(stacked), tuple(inputs())).module()
    run_passes([fuse_attention], inductor_detops.Settings(), module)
    assert "ms_deform_attn" in module.code
    assert_matches(module(*inputs()), stacked(*inputs()))


@pytest.mark.parametrize(
    "function",
    [
        lambda *given: joined(*given, mode="nearest"),
        lambda *given: joined(*given, padding_mode="border"),
        lambda *given: joined(*given, align_corners=True),
        lambda *given: joined(*given[:4], given[4].repeat(1, 3, 1, 1)),
        lambda *given: joined(*given[:4], 2.0),
        lambda *given: (torch.stack(sampled(given), -1).flatten(-2) * given[4]).sum(-1),
        lambda *given: (torch.cat(sampled(given), -1) * given[4]).sum(-2),
        lambda *given: (torch.cat(sampled(given), -1) * given[4]).sum(-1, keepdim=True),
        lambda *given: changed_meanwhile(lambda maps: operator.iadd(maps, 1), *given),
        lambda *given: changed_meanwhile(lambda maps: F.leaky_relu(maps, 0.1, True), *given),
        lambda *given: changed_meanwhile(bump, *given),
        lambda *given: (torch.cat([namesake(given[i], given[2 + i]) for i in range(2)], -1) * given[4]).sum(-1),
        lambda *given: torch.vmap(joined)(*(each[None] for each in given)),
        lambda *given: torch.func.grad(lambda *each: joined(*each).sum())(*given),
        forward_derivative,
        sampled_with_no_gradient,
        squared,
        read_twice,
    ],
)
def test_anything_else_stays(function):
    assert not is_fused(function, inputs())


@pytest.mark.slow
def test_compiled_with_gradients():
    def with_gradients(run):
        given = [each.requires_grad_() for each in inputs((1, 3))]
        return [found := run(*given), *torch.autograd.grad(found.square().sum(), given)]

    found, kernels = run_and_list_kernels(with_gradients, inductor_detops.compile(joined, fullgraph=True))
    assert kernels == ["ms_deform_attn", "ms_deform_attn_backward"]
    assert_matches(found, with_gradients(joined))
