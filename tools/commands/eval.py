"""Score one model or several on a split of a corpus: FPR95, top-1, mAP, and the threshold to match at.

`patchmill eval pixels CORPUS` scores the raw pixels, as a baseline. Given photos with homographies or a COLMAP model
in place of a corpus, it counts the correct matches between them, beside RootSIFT's. Given plain photos that overlap,
it compares the models by their verified matches and their time.
"""

import argparse
from dataclasses import replace
from math import comb
from pathlib import Path

from patchmill.features.baselines import BASELINES, RootSift
from patchmill.features.model import Model
from patchmill.features.opening import open_model
from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.model_names import ROOT_SIFT
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import print_report
from patchmill.ingest.corpus.manifest import MANIFEST, is_corpus
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.folders import walk
from patchmill.ingest.sources.image_files import has_image_suffix
from patchmill.tools.commands.model_arguments import add_scoring_arguments, model_options, placement_of
from patchmill.tools.commands.photo_arguments import (
    add_describing_arguments,
    add_masks,
    add_model_photos,
    describing_options,
)
from patchmill.tools.scores.learnt import has_learnt, marks_learnt_by
from patchmill.tools.scores.photo_tables import comparison_lines, scene_lines
from patchmill.tools.scores.tables import score_lines

KEYPOINTS, PAIRS, FEW_PHOTOS = 1000, 100, 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    add = parser.add_argument
    about = "a corpus's folder or URL; or a folder of photos that overlap, with any homographies or COLMAP models"
    add("corpus", metavar="CORPUS|PHOTOS", help=about)
    add("--patches", type=at_least(8), metavar="N", help="score a fixed sample of at most N patches (default: all)")
    add("--no-benchmarks", action="store_true", help="leave out PhotoTour's pair lists and HPatches' matching task")
    add("--json", action="store_true", help="print JSON, with the scores as fractions")
    scenes = parser.add_argument_group("for photos")
    add_describing_arguments(scenes, KEYPOINTS)
    add_masks(scenes)
    add_model_photos(scenes)
    about = f"score at most this many pairs in each scene (default: {PAIRS}, or all of up to {FEW_PHOTOS} plain photos)"
    scenes.add_argument("--pairs", type=at_least(1), metavar="N", help=about)
    about = "do not check against the pixels that the homographies or the COLMAP model fit the photos"
    scenes.add_argument("--trust-identities", action="store_true", help=about)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    place = place_of(arguments.corpus)
    if isinstance(place, Path) and place.is_file() and has_image_suffix(place.name):
        raise PatchmillError(f"{place} is one photo; give the models, and then one folder of photos that overlap")
    if isinstance(place, Path) and _holds_photos(place):
        _score_photos(arguments, place)
    else:
        _score_corpus(arguments)


def _holds_photos(place: Path) -> bool:
    if not place.is_dir() or is_corpus(place) or (place / MANIFEST).exists():
        return False
    return any(folder.images or {"images.bin", "images.txt"} & set(folder.others) for folder in walk(place))


def _score_photos(arguments: argparse.Namespace, source: Path) -> None:
    from patchmill.features.scores.comparing import compare_on_photos
    from patchmill.features.scores.contest import Contest
    from patchmill.features.scores.scoring import score_scenes
    from patchmill.ingest.photos.corpus import photos_by_name
    from patchmill.ingest.photos.detector import use_threads
    from patchmill.ingest.photos.masks import Masks
    from patchmill.ingest.photos.scenes import scenes_in

    for name in "split", "patches", "threshold":
        if getattr(arguments, name) is not None:
            raise PatchmillError(f"--{name} is for a corpus, but {source} holds photos; leave it out")
    models = [open_model(path, **model_options(arguments)) for path in dict.fromkeys(arguments.models)]
    if len(models) == 1 and not isinstance(models[0], RootSift):  # one model's figures would say little
        models.insert(0, replace(BASELINES[ROOT_SIFT], threads=models[0].threads))
    use_threads(models[0].threads)

    scenes, masks = scenes_in(source, arguments.photos), None
    if arguments.masks:
        masks = Masks(arguments.masks, photos_by_name([(source, scene) for scene in scenes]))
        photos = set(masks.photos.values())
        scenes = [scene for scene in scenes if scene.truth or scene.path in photos]
    has_truth = any(scene.truth for scene in scenes)
    if arguments.photos and not has_truth:
        raise PatchmillError(f"--photos is for a COLMAP model, but {source} holds none; leave it out")
    pairs = arguments.pairs or (PAIRS if has_truth or len(scenes) > FEW_PHOTOS else comb(FEW_PHOTOS, 2))
    learnt = {model.name: marks_learnt_by(model) for model in models}
    contest = Contest.of(models, learnt, masks, pairs, **describing_options(arguments))
    if has_truth:
        report = score_scenes(contest, source, scenes, arguments.trust_identities)
    else:
        report = compare_on_photos(contest, source, scenes)
    print_report(report, scene_lines if has_truth else comparison_lines, as_json=arguments.json)


def _score_corpus(arguments: argparse.Namespace) -> None:
    from patchmill.tools.scoring_device import scoring_device
    from patchmill.train.evaluate.describing import check_corpus, describers, open_scored
    from patchmill.train.evaluate.evaluation import assess, eval_set_for
    from patchmill.train.evaluate.holdout import leak
    from patchmill.train.run.folder import RunFolder

    for name in "detector", "masks":
        if getattr(arguments, name) is not None:
            raise PatchmillError(f"--{name} is for photos, and a corpus's patches are cut already; leave it out")
    device, models_device = scoring_device(placement_of(arguments), arguments.models)
    options = model_options(arguments) | {"device": models_device}
    models = [open_scored(path, **options) for path in dict.fromkeys(arguments.models)]
    runs = [RunFolder(model.name) for model in models if model.checkpoint]
    corpus, split = Corpus(arguments.corpus), arguments.split or "val"
    if runs and split not in corpus.splits:  # held-out identities are those of the corpus as the run knew it
        corpus = runs[0].open_corpus(arguments.corpus)
    for model in models:
        check_corpus(model, corpus)
    eval_set, *_ = (eval_set_for(model.checkpoint, corpus, split) for model in models)  # each must have this split
    if runs and (warning := leak(corpus, eval_set)):
        log.warning(f"{eval_set.description}: {warning}")
    ways = [describers(model, corpus, eval_set.split, device) for model in models]

    how = corpus, eval_set, arguments.patches, not arguments.no_benchmarks, arguments.threshold
    assessments, results = {}, {}
    for model, (describe, without_masks) in zip(models, ways, strict=True):
        assessments[model.name] = found = assess(describe, *how)
        step = model.checkpoint.step if model.checkpoint else None
        found.scores.update(step=step, split=split, held_out=eval_set.held_out)
        learnt = isinstance(model, Model) and not eval_set.held_out and has_learnt(model, corpus, eval_set.split)
        found.scores["learnt"] = learnt
        results[model.name] = found.scores
        if without_masks is not None:
            assessments[f"{model.name} without masks"] = found = assess(without_masks, *how)
            results[model.name]["without_masks"] = found.scores

    (_, first), *others = assessments.items()
    differences = {name: found.minus(first) for name, found in others} if len(models) > 1 else {}
    report = {"models": results, "differences": differences} if differences else results[models[0].name]
    columns = {name: found.scores for name, found in assessments.items()}
    print_report(report, lambda _: score_lines(columns, differences, eval_set.description), as_json=arguments.json)
