import pytest
import torch

from patchmill.train import DescriptorNet, supcon_loss
from patchmill.train.network.heads import HEADS
from patchmill.train.network.operations import standardise, wrapped


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("channels", "parameters"), [(1, 1_057_696), (2, 1_058_496)])
def test_it_has_the_recipes_size(channels, parameters):
    assert sum(p.numel() for p in DescriptorNet(channels=channels).parameters()) == parameters


@pytest.mark.parametrize(("size", "kernel"), [(32, 3), (64, 5), (65, 5), (128, 9), ((64, 30), 3)])
def test_any_patch_size_gives_unit_descriptors(size, kernel):
    net = DescriptorNet(width=2, size=size)
    assert net.body[3].conv.kernel_size == (kernel, kernel)
    descriptors = net(torch.rand(3, 1, *net.size))
    assert descriptors.shape == (3, 128)
    torch.testing.assert_close(descriptors.norm(dim=1), torch.ones(3))


def test_weights_start_orthogonal():
    weight = DescriptorNet().body[2].conv.weight.flatten(1)
    torch.testing.assert_close(weight @ weight.T, 0.36 * torch.eye(64))


def test_the_maximum_is_over_the_angle():
    net, patch = DescriptorNet(width=4, size=128).eval(), torch.zeros(1, 1, 128, 128)
    patch[..., 58:62, 58:62] = torch.randn(4, 4)
    patch[..., 58:62, 58:62] -= patch.sum() / 16
    torch.testing.assert_close(net(patch.roll(4, 2)), net(patch))
    assert not torch.allclose(net(patch.roll(4, 3)), net(patch), atol=0.01)


def test_a_mask_weights_the_statistics_and_is_passed_on():
    patches = torch.rand(3, 2, 8, 8)
    patches[:, 1, :, :4], patches[:, 1, :, 4:], patches[:, 0, :, 4:] = 0.5, 0, 100
    result = standardise(patches)
    torch.testing.assert_close(result[:, :1, :, :4], standardise(patches[:, :1, :, :4]))
    assert torch.equal(result[:, 1], patches[:, 1])


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("flat", [2, 4])
def test_flat_patches_and_empty_masks_stay_finite(channels, flat):
    net, patches = DescriptorNet(width=2, channels=channels, size=16), torch.rand(4, channels, 16, 16)
    patches[:flat, 0], patches[1:3, 1:] = 0.5, 0
    loss = supcon_loss(net(patches), torch.tensor([0, 1, 0, 1]))
    loss.backward()
    assert loss.isfinite() and all(p.grad.isfinite().all() for p in net.parameters())


def test_a_patch_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"\(N, 1, 64, 64\)"):
        DescriptorNet(width=2)(torch.rand(2, 1, 128, 128))


def test_the_fourier_head_is_the_magnitudes_of_the_lowest_five_bins():
    x = torch.rand(3, 6, 16, 7)
    torch.testing.assert_close(HEADS["fourier"](6, 16, 7)(x), torch.fft.rfft(x, dim=2)[:, :, :5].abs())


def test_the_harmonic_head_mixes_each_bin_by_a_complex_matrix():
    head, x = HEADS["harmonic"](6, 16, 7), torch.rand(3, 6, 16, 7)
    spectrum = torch.fft.rfft(x, dim=2).permute(2, 0, 3, 1).flatten(2)
    mixed = [
        values @ torch.complex(*matrix.chunk(2)).T for values, matrix in zip(spectrum, head.matrices, strict=False)
    ]
    torch.testing.assert_close(head(x), torch.stack(mixed, 2).abs()[..., None])


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_wrapping_is_a_circular_pad_with_its_gradient(rows):
    x, pull = torch.rand(2, 3, 5, 4, requires_grad=True), torch.rand(2, 3, 5 + 2 * rows, 4)
    ours, theirs = wrapped(x, rows), torch.nn.functional.pad(x, (0, 0, rows, rows), "circular")
    assert torch.equal(ours, theirs) and torch.equal(wrapped(x.detach(), rows), theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, pull), torch.autograd.grad(theirs, x, pull))
