"""Photos with known geometry: painted walls, seen flat, through homographies, and as a room through real cameras."""

import cv2
import numpy as np
from PIL import Image

from patchmill.ingest.photos.colmap_library import pycolmap
from patchmill.ingest.photos.detector import detect

SIZE = 240, 180
LENSES = {
    "PINHOLE": [230, 230, 120, 90],
    "SIMPLE_RADIAL": [230, 120, 90, -0.15],
    "OPENCV_FISHEYE": [230, 230, 120, 90, 0.05, 0, 0, 0],
}


def painting(seed, size=SIZE):
    """Overlapping discs of all sizes, whose statistics are near a photo's."""
    rng, (width, height) = np.random.default_rng(seed), size
    canvas = np.full((2 * height, 2 * width), 128, np.uint8)
    for radius in sorted(6 / rng.uniform(0.01, 1, width * height // 30) ** 0.5, reverse=True):
        centre = rng.integers(0, [2 * width, 2 * height]).tolist()
        axes = int(radius), int(radius * rng.uniform(0.4, 1))
        cv2.ellipse(canvas, centre, axes, rng.uniform(0, 180), 0, 360, int(rng.integers(256)), -1)
    return cv2.resize(canvas, size, interpolation=cv2.INTER_AREA)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def save_turned(path, upright, orientation):
    """As a camera does: the pixels as the sensor had them, and how to turn them upright."""
    turn = Image.Transpose
    undo = {2: turn.FLIP_LEFT_RIGHT, 3: turn.ROTATE_180, 4: turn.FLIP_TOP_BOTTOM, 5: turn.TRANSPOSE}
    undo |= {6: turn.ROTATE_90, 7: turn.TRANSVERSE, 8: turn.ROTATE_270}
    exif = Image.Exif()
    exif[0x112] = orientation
    stored = np.asarray(Image.fromarray(upright).transpose(undo[orientation])) if orientation > 1 else upright
    save(path, stored, exif=exif)
    return stored


def plain_photos(folder, seeds):
    for seed in seeds:
        save(folder / f"photo {seed}.png", painting(seed))
    return folder


def sequence(folder, seed=50, layout="hpatches", turn=8):
    image = painting(seed)
    for n in 1, 2, 3:
        matrix = np.vstack(
            [cv2.getRotationMatrix2D((120, 90), turn * (n - 1), 1.15 ** (n - 1)), [2e-4 * (n - 1), 0, 1]]
        )
        photo, name = (f"{n}.ppm", f"H_1_{n}") if layout == "hpatches" else (f"img{n}.png", f"H1to{n}p")
        save(folder / photo, cv2.warpPerspective(image, matrix, SIZE, borderMode=cv2.BORDER_REFLECT))
        if n > 1:
            np.savetxt(folder / name, matrix)
    return folder


class Room:
    """Two walls that meet in a corner at z = 6, seen from cameras on an arc."""

    def __init__(self, lens="SIMPLE_RADIAL", photos=4, zoom=1, step=0.15, seed=99):
        params = np.array(LENSES[lens], float)
        params[: 3 if lens == "SIMPLE_RADIAL" else 4] *= zoom
        self.camera = pycolmap.Camera(model=lens, width=SIZE[0] * zoom, height=SIZE[1] * zoom, params=params)
        self.paint, self.poses = painting(seed, (400 * zoom, 300 * zoom)), []
        for n in range(photos):
            rotation = pycolmap.Rotation3d([0, step * (n - (photos - 1) / 2), 0])
            self.poses.append(pycolmap.Rigid3d(rotation, [0, 0.1 * n, 5 + 0.3 * n] - rotation.matrix() @ [0, 0, 5]))

    def rays(self, pixels):
        return np.column_stack([self.camera.cam_from_img(pixels), np.ones(len(pixels))])

    def hits(self, n, pixels):
        """Where the rays through these pixels, in COLMAP's frame, meet a wall."""
        back = self.poses[n].inverse()
        rays = self.rays(pixels) @ back.rotation.matrix().T
        lengths = np.array(
            [(6 - back.translation @ normal) / (rays @ normal) for normal in ([0.6, 0, 1], [-0.6, 0, 1])]
        )
        return back.translation + rays * np.where(lengths > 0, lengths, np.inf).min(0)[:, None]

    def photo(self, n):
        (height, width), paint = (self.camera.height, self.camera.width), self.paint
        places = self.hits(n, np.stack(np.meshgrid(np.arange(width), np.arange(height)), 2).reshape(-1, 2) + 0.5)
        places = np.float32(places[:, :2] * paint.shape[1] / 8 + np.divide(paint.shape[1::-1], 2))
        return cv2.remap(paint, places.reshape(height, width, 2), None, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)

    def project(self, folder, form="bin", detector="sift"):
        """With a track at each of the first photo's keypoints, in COLMAP's text format or its binary one."""
        photos = [self.photo(n) for n in range(len(self.poses))]
        if detector == "sift":
            found = [point.pt for point in cv2.SIFT.create(enable_precise_upscale=True).detect(photos[0])]
        else:
            found = detect(photos[0], detector, 400)[:, :2].tolist()
        points = self.hits(0, np.unique(found, axis=0) + 0.5)
        images, tracks = [], [[] for _ in points]
        for n, pose in enumerate(self.poses):
            save(folder / f"images/view{n}.png", photos[n])
            pixels = self.camera.img_from_cam(pose * points)
            seen = np.flatnonzero(((pixels > 0) & (pixels < photos[n].shape[::-1])).all(1))
            images += [
                " ".join(map(str, [n + 1, *np.roll(pose.rotation.quat, 1), *pose.translation, 1, f"view{n}.png"]))
            ]
            images += [" ".join(f"{pixels[i, 0]} {pixels[i, 1]} {i + 1}" for i in seen)]
            for place, i in enumerate(seen):
                tracks[i] += [n + 1, place]
        (model := folder / "sparse/0").mkdir(parents=True)
        camera = 1, self.camera.model.name, self.camera.width, self.camera.height, *self.camera.params
        (model / "cameras.txt").write_text(" ".join(map(str, camera)) + "\n")
        (model / "images.txt").write_text("\n".join(images) + "\n")
        lines = ([i + 1, *point, 0, 0, 0, 0.1, *tracks[i]] for i, point in enumerate(points))
        (model / "points3D.txt").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
        if form == "bin":
            pycolmap.Reconstruction(model).write_binary(model)
            for file in model.glob("*.txt"):
                file.unlink()
        return folder
