"""The Triton kernels in plain torch, by the same names and arguments. `test_twins.py` holds them to the kernels.

Like the kernels, they compute in float32 and round as they store. Where programs share a sum, the first takes it all.
"""

import torch
import torch.nn.functional as F


def _tiles(maps, halo=False):
    tiles = maps.view(len(maps), -1, 32, 128)
    return tiles[:, 1:-1] if halo else tiles


def _through_relu(y, table, da, halo):
    return torch.where(y * table[0] + table[1] > 0, _tiles(da, halo).float(), 0)


def sum_kernel(y, da, table, sums, tiles, per_patch, ROWS, HALO, BACKWARD):
    y = _tiles(y).float()
    g = _through_relu(y, table, da, HALO) if BACKWARD else y
    sums.zero_().view(-1, 2, 128)[0] = torch.stack([g.sum((0, 1, 2)), (g * y).sum((0, 1, 2))])


def apply_kernel(y, a, dy, table, per_patch, ROWS, HALO, BACKWARD):
    y = _tiles(y).float()
    if BACKWARD:
        _tiles(dy).copy_(_through_relu(y, table, a, HALO) * table[0] + y * table[2] + table[3])
    else:
        _tiles(a, HALO).copy_((y * table[0] + table[1]).relu_())


def pool_kernel(y, table, seed, pooled, winner, peak, dropout, CELLS):
    """Its dropout has the kernel's rate, and other draws."""
    a = (y.float() * table[0] + table[1]).relu_()
    if dropout:
        a *= torch.rand(a.shape, generator=torch.default_generator.clone_state().manual_seed(int(seed))) >= dropout
    best, row = a.max(1)
    pooled.copy_(best / (1 - dropout))
    winner.copy_(torch.where(best <= 0, 16, row))
    peak.copy_(torch.where(best <= 0, 0, y.gather(1, row[:, None])[:, 0]))


def unpool_kernel(y, table, g, winner, dy, CELLS):
    won = winner[:, None] == torch.arange(16)[:, None, None]
    dy.copy_(torch.where(won, (g * table[0])[:, None], 0) + y.float() * table[2] + table[3])


def _windows(x, taps, wrap):
    x = F.pad(F.pad(x.float(), (0, 0, 2, 2), "circular" if wrap else "constant"), (2, 2))
    windows = F.pad(F.unfold(x, 6, stride=2).mT, (0, 1), value=1.0)
    return F.pad(windows, (0, taps - windows.shape[2]))


def gram_kernel(x, gram, *, TAPS, WRAP, **_):
    v = _windows(x, TAPS, WRAP)
    gram.zero_()[0] = (v.mT @ v).sum(0)


def stem_kernel(x, w, io, dw, *, TAPS, WRAP, BACKWARD, **_):
    v = _windows(x, TAPS, WRAP)
    y, io = (v @ w.float()).view(len(x), 32, 32, 128), _tiles(io, WRAP)
    if BACKWARD:
        dw.zero_()[0] = (v.mT @ torch.where(y > 0, io.float(), 0).flatten(1, 2)).sum(0)
    else:
        io.copy_(y.relu_())


@torch.no_grad()
def run(name, *arguments, **keywords):
    globals()[name](*(value.data if isinstance(value, torch.Tensor) else value for value in arguments), **keywords)
