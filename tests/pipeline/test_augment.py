import math
from dataclasses import replace

import pytest
import torch

from patchmill.pipeline.augment import AUGMENTATIONS, Augmenter
from patchmill.pipeline.plane import Plane, blurred
from patchmill.pipeline.sampling import chance
from patchmill.train.network.operations import standardise

CPU = torch.device("cpu")
NOTHING = dict.fromkeys(["rotation", "zoom", "stretch", "shift", "blur", "gamma", "noise", "occlusion"], 0.0)
kinds = pytest.mark.parametrize("kind", AUGMENTATIONS)


def scene(points):
    x, y = points[0], points[1]
    return torch.sin(3 * x + 1) * torch.cos(2 * y - x) + y


def points_of(plane):
    """(3, pixels): x, y and 1."""
    return plane.seen_through(torch.eye(3)).flatten(1)


def augmented(limits, batch, seed=0, step=0, first_row=0, views=1, dtype=torch.float32):
    return Augmenter(limits, batch.shape[2:], batch.device, None, views, dtype)(batch, seed, step, first_row)


def patches(count=12, channels=1, shape=(32, 24)):
    return torch.rand(count, channels, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("log_polar", "radii"), [(True, None), (True, (2, 96)), (False, None), (False, (0, 6))])
def test_a_warp_is_the_patch_that_the_warped_image_would_give(log_polar, radii):
    plane = Plane((64, 48), log_polar, CPU, radii)
    assert not log_polar or points_of(plane)[0, 0] == pytest.approx(1 / 48 if radii else 1 / 32)
    affine = torch.tensor([[0.3, -0.55, 0.02], [0.6, 0.25, -0.03]])
    found = plane.warp(scene(points_of(plane)).view(1, 1, 64, 48), affine[None])
    seen = affine @ points_of(plane)
    inside = seen.norm(dim=0) > 1 / 32  # a log-polar patch knows nothing of its very centre
    assert (found.flatten() - scene(seen))[inside].abs().max() < 0.01


@pytest.mark.parametrize("log_polar", [True, False])
def test_a_blur_is_the_images(log_polar):
    plane, sigma = Plane((64, 64), log_polar, CPU, None), 0.06
    wave = torch.cos(15 * points_of(plane)[0])
    found = blurred(wave.view(1, 1, 64, 64), *plane.blur_weights(sigma)).flatten()
    clear_of_edges = (points_of(plane)[:2].norm(dim=0) - 0.5).abs() < 0.2
    assert (found - wave * math.exp(-0.5 * (15 * sigma) ** 2))[clear_of_edges].abs().max() < 0.1


@kinds
@pytest.mark.parametrize("channels", [1, 2])
def test_a_row_depends_on_the_seed_the_step_and_its_place_alone(kind, channels, device):
    limits, batch = AUGMENTATIONS[kind], patches(channels=channels)
    whole, state = augmented(limits, batch, 1, 5), torch.get_rng_state()
    assert torch.equal(batch, patches(channels=channels)) and torch.equal(augmented(limits, batch, 1, 5), whole)
    share = augmented(limits, batch[7:].to(device), 1, 5, first_row=7).cpu()
    torch.testing.assert_close(share, whole[7:], atol=1e-2 if device.type == "cuda" else 1e-5, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)
    for other in (
        augmented(limits, batch, 2, 5),
        augmented(limits, batch, 1, 6),
        augmented(limits, batch, 1, 5, first_row=1),
    ):
        assert (other - whole).abs().amax((1, 2, 3)).min() > 0.05


@kinds
def test_each_change_acts_and_none_changes_nothing(kind):
    batch, idle = patches(64), replace(AUGMENTATIONS[kind], twins=False, **NOTHING)
    torch.testing.assert_close(standardise(augmented(idle, batch, 0, 0)), standardise(batch), atol=1e-3, rtol=0)
    for name in NOTHING:
        one = replace(idle, **{name: getattr(AUGMENTATIONS[kind], name)})
        change = (standardise(augmented(one, batch, 0, 0)) - standardise(batch)).abs().max()
        assert change > 0.1 if getattr(one, name) else change < 1e-3, name


@kinds
def test_a_mask_moves_with_its_pixels(kind):
    batch = patches(channels=1).repeat(1, 2, 1, 1) / 2 + 0.25
    moved = augmented(
        replace(AUGMENTATIONS[kind], twins=False, blur=0.0, gamma=0.0, noise=0.0, occlusion=0.0), batch, 0, 0
    )
    assert (moved[:, 1] - batch[:, 1]).abs().mean() > 0.05
    torch.testing.assert_close(standardise(moved[:, 1:]), standardise(moved[:, :1]), atol=1e-4, rtol=0)


@kinds
def test_what_lies_under_a_mask_does_not_reach_valid_pixels(kind):
    batch = patches(channels=2)
    batch[:, 1, :, :12], batch[:, 1, :, 12:] = 1, 0
    other = batch.clone()
    other[:, 0, :, 12:] = -1000
    limits = replace(AUGMENTATIONS[kind], twins=False, rotation=0.0, zoom=0.0, stretch=0.0, shift=0.0, occlusion=0.0)
    torch.testing.assert_close(
        augmented(limits, other, 0, 0)[..., :11], augmented(limits, batch, 0, 0)[..., :11], atol=0.02, rtol=0
    )


@kinds
def test_some_occlusions_are_marked_in_the_mask(kind):
    batch = patches(64, channels=2)
    batch[:, 1] = 1
    masks = augmented(replace(AUGMENTATIONS[kind], twins=False, occlusion=1.0), batch, 0, 0)[:, 1]
    assert 16 < (masks == 0).flatten(1).any(1).sum() < 48 and masks.mean() > 0.8


@kinds
@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (65, 65)])
def test_flat_patches_and_empty_masks_stay_finite(kind, shape):
    batch = torch.full((4, 2, *shape), 200.3)
    batch[:2, 1], batch[2:, 1] = 0, 1
    assert augmented(AUGMENTATIONS[kind], batch, 0, 0).isfinite().all()
    assert not augmented(replace(AUGMENTATIONS[kind], twins=False, occlusion=0.0), batch[:, :1], 0, 0).any()


@pytest.mark.parametrize(
    ("kind", "channels", "released"),
    [
        ("log-polar", 1, [0.6346, 0.6119, 0.6199, 0.6662]),
        ("log-polar", 2, [0.6454, 0.6124, 0.6333, 0.623]),
        ("cartesian", 1, [0.6429, 0.5899, 0.5537, 0.6314]),
        ("cartesian", 2, [0.6187, 0.5931, 0.6532, 0.6351]),
    ],
)
def test_a_released_augmentation_keeps_its_results(kind, channels, released):
    given = (torch.arange(24.0 * channels * 32 * 32).view(24, channels, 32, 32) ** 2 * 1e-5).sin().abs()
    found = augmented(AUGMENTATIONS[kind], given, 1, 2)[:, 0].unflatten(0, (4, 6))[..., 5::9, 3::11]
    assert found.mean((1, 2, 3)).tolist() == pytest.approx(released, abs=2e-4)


def test_twins_mirror_and_invert_all_views_of_an_identity_alike():
    given, twins = (
        patches(1).repeat(96, 1, 1, 1),
        replace(AUGMENTATIONS["log-polar-mild"], **NOTHING | {"twins": True}),
    )
    found, plain = augmented(twins, given, 0, 0, views=3), augmented(replace(twins, twins=False), given[:1], 0, 0)[0]
    mirrored = plain.flip(1).roll(1, 1)
    kinds = (found[:, None] - torch.stack([plain, 1 - plain, mirrored, 1 - mirrored])).abs().amax((2, 3, 4)) < 1e-3
    which = kinds.int().argmax(1).view(-1, 3)
    assert kinds.any(1).all() and (which == which[:, :1]).all() and len(which.unique()) == 4
    torch.testing.assert_close(augmented(twins, given[40:], 0, 0, 40, views=3), found[40:])


def test_the_device_draws_the_hosts_numbers(device):
    """A flat patch shows nothing but its occlusion's shade, which is its fourteenth number."""
    limits = replace(AUGMENTATIONS["log-polar"], **NOTHING | {"occlusion": 1.0})
    for step in 0, 1, 15, 16, 33:  # with keys on both sides of 2⁶³
        wanted = (chance.bits(chance.key(7, "augment", step), 50 * 16) >> 40) / 2**24
        found = augmented(limits, torch.zeros(40, 1, 64, 4, device=device), 7, step, first_row=10)
        assert found.amax((1, 2, 3)).tolist() == wanted[160 + 13 :: 16].tolist()


@kinds
@pytest.mark.parametrize("channels", [1, 2])
def test_bf16_changes_the_result_by_a_few_gray_levels_at_most(kind, channels):
    batch = patches(64, channels)
    batch[:, 0] = 1000 + batch[:, 0]  # whose contrast bf16 itself could not hold
    difference = augmented(AUGMENTATIONS[kind], batch, dtype=torch.bfloat16) - augmented(AUGMENTATIONS[kind], batch)
    assert difference.abs().mean() < 1 / 255 and difference.abs().max() < 8 / 255
