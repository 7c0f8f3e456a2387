"""Turn photos into a corpus: alone, or with homographies, a COLMAP model or matches. Run it again to resume."""

import argparse
import gc
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from patchmill.ingest.base.arguments import boards, patch_size, radii
from patchmill.ingest.base.detectors import DETECTORS, detector_for
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.threads import default_workers
from patchmill.ingest.base.url import folder_to_change
from patchmill.ingest.build.geometry import radii_of
from patchmill.ingest.build.passes import MOST_WORKERS
from patchmill.ingest.build.request import CHOICES, Request
from patchmill.ingest.command import add_corpus_arguments, split_choice, summary
from patchmill.ingest.corpus.manifest import Manifest, Radii
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.scenes import stored_scenes
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.tools.commands.photo_arguments import add_masks, add_model_photos

SHAPE, IDENTITIES = (32, 32), 1000
MATCHED_IDENTITIES = 50_000
"""By default, matches give no more in all. A short run would hardly draw them twice."""
UNRECORDED_IDENTITIES = 100
"""The default of the release whose corpora do not record it."""
RADII = {"log-polar": (0.5, 16.0), "cartesian": (0.0, 6.0)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a folder with any mix of photos, sequences with homographies and COLMAP models; or one photo"
    add("sources", nargs="+", metavar="SOURCE", help=about)
    add_corpus_arguments(parser)
    about = "the kind of patch to cut (default: log-polar, unless --radii start at 0)"
    add("--geometry", choices=CHOICES["geometry"], help=about)
    about = (
        "what finds the keypoints (default: corners, or that of the model of --features; sift for Cartesian patches)"
    )
    add("--detector", choices=DETECTORS, help=about)
    usual = " and ".join(f"{inner:g},{outer:g} for {name}" for name, (inner, outer) in RADII.items())
    about = f"a patch's inner and outer radius, in a keypoint's sigmas (default: {usual})"
    add("--radii", type=radii, metavar="INNER,OUTER", help=about)
    add("--size", type=patch_size, metavar="N|HxW", help=f"a patch's size in pixels (default: {SHAPE[0]})")
    about = (
        f"take at most this many identities for each photo (default: {IDENTITIES}, or fewer from many matched photos)"
    )
    add("--identities", type=at_least(1), metavar="N", help=about)
    about = "decides the random warps and the choice of keypoints (default: 0)"
    add("--seed", type=at_least(0), metavar="N", help=about)
    about = "the photos' features, from `describe` or hloc; with --matches, their tracks become the identities"
    add("--features", type=Path, metavar="FEATURES.h5", help=about)
    add("--matches", type=Path, metavar="MATCHES.h5", help="the matches of --features, from `match` or hloc")
    add_masks(parser)
    add_model_photos(parser)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.ingest.photos.corpus import cut_corpus
    from patchmill.ingest.photos.cutter import Geometry
    from patchmill.ingest.photos.detector import use_threads
    from patchmill.ingest.photos.scenes import scenes_in
    from patchmill.ingest.photos.scenes.scene import Cutting, Scene

    if (arguments.features is None) != (arguments.matches is None):
        raise PatchmillError("--features and --matches go together: give the files of `describe` and of `match`")
    if arguments.matches and arguments.photos:
        raise PatchmillError("--photos is for a COLMAP model; with --matches, give the photos' folder as the source")
    out = folder_to_change(arguments.out, "cut into a folder, and upload that")
    plain = "size", "radii", "geometry", "compress", "shard_size", "skip_bad", "append", "overwrite"
    asked = Request(
        split=split_choice(arguments.split or [], arguments.sources),
        val_boards=boards(arguments.val_boards),
        test_boards=boards(arguments.test_boards),
        trust_identities=arguments.trust_identities,
        **{name: getattr(arguments, name) for name in plain},
    )
    geometry = Geometry(*_shape_and_radii(asked, out))
    if asked.geometry not in (None, "log-polar" if geometry.log_polar else "cartesian"):
        raise PatchmillError(
            f"--geometry {asked.geometry} does not fit these radii: Cartesian ones start at 0, and no others"
        )
    request = replace(asked, radii=geometry.radii)
    base = Corpus(out) if asked.append else None
    sources, workers = list(map(Path, arguments.sources)), arguments.workers or default_workers(MOST_WORKERS)
    # The workers fill the cores, so the threads of OpenCV and of BLAS would only spin in their way.
    use_threads(1)
    gc.freeze()  # no collection need walk what the imports made, in any fork or at exit
    with threadpool_limits(1, "blas"), ExitStack() as stack:
        detector, identities, seed = _detector_of(base, arguments.detector), IDENTITIES, 0
        scenes: Iterable[tuple[Path, Scene]]
        if arguments.matches:
            from patchmill.features.tracks.matched_photos import matched_photos
            from patchmill.features.tracks.matched_scene import matched_scenes

            matched = stack.enter_context(matched_photos(arguments.features, arguments.matches))
            scenes = matched_scenes(matched, sources)
            detector = detector or (matched.models_detector if geometry.log_polar else None)
            identities = min(identities, math.ceil(MATCHED_IDENTITIES / sum(len(scene.photos) for _, scene in scenes)))
        else:
            scenes = ((source, scene) for source in sources for scene in scenes_in(source, arguments.photos))
        if base is not None:
            identities, seed = _choices_of(base)
        cutting = Cutting(
            geometry=geometry,
            detector=detector_for(geometry.log_polar, detector),
            identities=arguments.identities or identities,
            seed=seed if arguments.seed is None else arguments.seed,
        )
        print(summary(cut_corpus(sources, out, cutting, request, scenes, arguments.masks, workers)))


def _detector_of(base: Corpus | None, asked: str | None) -> str | None:
    """A model describes at one detector's keypoints, so a corpus has only one."""
    if base is None or base.detector is None:
        return asked
    if asked not in (None, base.detector):
        raise PatchmillError(
            f"--detector {asked} differs from the corpus's {base.detector}; an append cannot change it, so cut all the "
            "sources again with --overwrite"
        )
    return base.detector


def _choices_of(base: Corpus) -> tuple[int, int]:
    """Its --identities and --seed. Where it does not record them, its richest plain photo shows the first."""
    if (cut := base.manifest.cut) is not None:
        return cut.identities, cut.seed
    sizes = Counter(base.index["board"].take(base.identities()).to_pylist())
    plain = (sizes[scene.board] for scene in stored_scenes(base) if has_image_suffix(scene.board))
    return max(plain, default=UNRECORDED_IDENTITIES), 0


def _shape_and_radii(asked: Request, out: Path) -> tuple[tuple[int, int], Radii]:
    """An append cuts as the corpus was cut."""
    if not asked.append:
        return asked.size or SHAPE, asked.radii or RADII[asked.geometry or "log-polar"]
    base = Manifest.of_corpus(out)
    asked.check_append(base.encoding)
    if (known := radii_of([], asked.radii, base, base.encoding.log_polar)) is None:
        raise PatchmillError(f"{out} does not record its patches' radii; give them, like --radii 0.5,16")
    return base.encoding.shape, known
