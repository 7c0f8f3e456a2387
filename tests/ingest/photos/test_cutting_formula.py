"""A cutter that follows only the words of "Cutting your own patches" in docs/reference/export.md."""

import numpy as np
import pytest
import torch
from photo_scenes import painting

from patchmill.features import describe, open_model


def pyramid_of(rgb):
    levels = [np.round(rgb @ [0.299, 0.587, 0.114])]
    while levels[-1].size > 1:
        level = levels[-1]
        for _ in "rows", "columns":
            mirrored = np.pad(level, [(2, 2), (0, 0)], "reflect")
            level = sum(tap / 16 * mirrored[n : n + len(level) : 2] for n, tap in enumerate([1, 4, 6, 4, 1])).T
        levels.append(np.round(level))
    return levels


def samples_of(sigma, theta, shape, radii):
    (i, j), (height, width), (inner, outer) = np.indices(shape), shape, radii
    if inner:
        r, phi = sigma * inner * (outer / inner) ** (j / (width - 1)), 2 * np.pi * i / height
        return r * np.cos(phi), r * np.sin(phi), r * max(2 * np.pi / height, np.log(outer / inner) / (width - 1))
    a, b = sigma * outer * ((2 * j + 1) / width - 1), sigma * outer * ((2 * i + 1) / height - 1)
    u, v = a * np.cos(theta) - b * np.sin(theta), a * np.sin(theta) + b * np.cos(theta)
    return u, v, np.full(shape, 2 * sigma * outer / min(shape))


def bilinear(level, x, y):
    x, y = x.clip(0, level.shape[1] - 1), y.clip(0, level.shape[0] - 1)
    left, right, top, bottom = (way(z).astype(int) for z in (x, y) for way in (np.floor, np.ceil))
    upper, lower = (level[row, left] + (x - left) * (level[row, right] - level[row, left]) for row in (top, bottom))
    return upper + (y - top) * (lower - upper)


def cut_by_the_manual(rgb, keypoints, shape, radii):
    levels, patches = pyramid_of(rgb), []
    for x, y, sigma, degrees in keypoints:
        u, v, s = samples_of(sigma, np.deg2rad(degrees), shape, radii)
        c = np.log2(s).clip(0, len(levels) - 1)
        read = [bilinear(level, (x + u) / 2**n, (y + v) / 2**n) for n, level in enumerate(levels)]
        finer, coarser = (np.choose(way(c).astype(int), read) for way in (np.floor, np.ceil))
        patches.append(np.round(finer + (c - np.floor(c)) * (coarser - finer)) / 255)
    return np.float32(patches)[:, None]


PHOTO = np.stack([painting(seed, (157, 122)) for seed in range(3)], 2)


@pytest.mark.parametrize(
    ("shape", "radii"), [((32, 32), (0.5, 16)), ((32, 16), (1, 24)), ((9, 64), (0.5, 8)), ((16, 20), (0, 6))]
)
def test_a_model_is_given_the_patches_of_the_formula(shape, radii):
    keypoints = np.random.default_rng(0).uniform([0, 0, -1, 0], [156, 121, 4, 360], (60, 4))
    keypoints[:, 2] = 2 ** keypoints[:, 2]
    keypoints[:3, :3] = [0, 0, 3], [156, 121, 6], [70, 60, 900]
    given = []
    describe(lambda patches: given.append(patches) or patches, PHOTO, keypoints, size=shape, radii=radii)
    differences = 255 * (torch.cat(given).numpy() - cut_by_the_manual(PHOTO, keypoints, shape, radii))
    assert np.quantile(abs(differences), 0.999) < 2.5 and abs(differences).max() < 5.5
    assert abs(differences).mean() < 0.3


def test_the_formula_and_the_metadata_give_the_descriptors_of_describe():
    photo = np.tile(PHOTO, (2, 2, 1))  # large enough for the coarsest corners
    model, (keypoints, wanted) = open_model("pretrained"), describe("pretrained", photo)
    shape = [int(model.metadata[side]) for side in ("height", "width")]
    radii = [float(model.metadata[f"{ring}_radius_sigmas"]) for ring in ("inner", "outer")]
    assert (model(cut_by_the_manual(photo, keypoints, shape, radii)) * wanted).sum(1).min() > 0.995
    assert set(keypoints[:, 2]) == {3, 6, 12}, "the manual names the σ of corners"
