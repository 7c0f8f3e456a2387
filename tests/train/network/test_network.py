import cv2
import pytest
import torch
import torch.nn.functional as F

from patchmill.train import DescriptorNet, supcon_loss
from patchmill.train.network.heads import HEADS
from patchmill.train.network.operations import averaged_down, relu_wrapped, standardise, wrapped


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


@pytest.mark.parametrize("rows", [1, 2, 3, 5])
def test_wrapping_is_a_circular_pad_with_its_gradient(rows):
    y, pull = torch.randn(2, 3, 5, 4, dtype=torch.float64, requires_grad=True), torch.rand(2, 3, 5 + 2 * rows, 4)
    ours, theirs = relu_wrapped(y, rows), F.pad(y.relu(), (0, 0, rows, rows), "circular")
    assert torch.equal(ours, theirs) and torch.equal(wrapped(y.relu(), rows), theirs)
    assert torch.equal(relu_wrapped(y.detach().clone(), rows), theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, y, pull), torch.autograd.grad(theirs, y, pull))
    assert torch.autograd.gradgradcheck(lambda y: relu_wrapped(y, rows).square(), y)


def test_a_wrapped_network_has_a_jacobian():
    net, patch = DescriptorNet(body="tiny", width=2, size=8, wrap=True, head="harmonic").eval(), torch.rand(1, 1, 8, 8)
    torch.testing.assert_close(torch.func.jacrev(net)(patch), torch.autograd.functional.jacobian(net, patch))


@pytest.mark.parametrize("size", [(64, 64), (128, 96), (65, 65), (48, 33), (32, 100)], ids=str)
def test_averaging_down_is_opencvs_by_area(size):
    down, across = torch.meshgrid(*(torch.linspace(0, 3, side) for side in size), indexing="ij")
    whole = size[0] % 32 == size[1] % 32 == 0
    patch = torch.rand(size) if whole else (down + 0.7 * across).sin()
    wanted = torch.from_numpy(cv2.resize(patch.numpy(), (32, 32), interpolation=cv2.INTER_AREA))
    found = averaged_down(patch[None, None], (32, 32))[0, 0]
    torch.testing.assert_close(found, wanted, atol=1e-6 if whole else 0.03, rtol=0)


def test_averaging_down_leaves_out_what_a_mask_hides():
    patch = torch.tensor([[[[1.0, 900], [3, 900]], [[1, 0], [1, 0]]]])
    assert averaged_down(patch, (1, 1)).flatten().tolist() == pytest.approx([2, 0.5])


@pytest.mark.parametrize(("size", "working"), [(64, (32, 32)), (65, (32, 32)), ((128, 20), (32, 20)), (16, (16, 16))])
def test_the_tiny_body_sees_only_averaged_patches(size, working):
    net = DescriptorNet(body="tiny", width=4, size=size).eval()
    small, patches = DescriptorNet(body="tiny", width=4, size=working).eval(), torch.rand(3, 1, *net.size)
    small.load_state_dict(net.state_dict())
    assert torch.equal(net(patches), small(averaged_down(patches, working)))
