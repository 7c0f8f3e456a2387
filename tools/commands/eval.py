"""Score one model or several on a split of a corpus: FPR95, top-1, mAP, and the threshold to match at.

`patchmill eval pixels CORPUS` scores the raw pixels, as a baseline. Given photos with homographies or a COLMAP model
in place of a corpus, it counts the right matches between them, beside RootSIFT's.
"""

import argparse
from pathlib import Path

from patchmill.ingest.base.entry import at_least
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.base.url import place_of
from patchmill.ingest.base.wording import print_report
from patchmill.ingest.corpus.manifest import MANIFEST, is_corpus
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.sources.folders import walk
from patchmill.tools.commands.model_arguments import add_scoring_arguments
from patchmill.tools.commands.photo_arguments import add_describing_arguments, add_model_photos
from patchmill.tools.scores.tables import comparison_lines, model_lines
from patchmill.train.settings import from_values

KEYPOINTS, PAIRS = 1000, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_scoring_arguments(parser)
    add = parser.add_argument
    add("corpus", metavar="CORPUS", help="or a folder of scenes")
    add("--patches", type=at_least(8), metavar="N", help="score a fixed sample of at most N (default: all)")
    add("--no-benchmarks", action="store_true", help="leave out PhotoTour's pair lists and HPatches' matching task")
    add("--json", action="store_true", help="print JSON, with the scores as fractions")
    scenes = parser.add_argument_group("for scenes")
    add_describing_arguments(scenes, KEYPOINTS)
    add_model_photos(scenes)
    about = f"score at most so many pairs of photos a scene, spread evenly (default: {PAIRS})"
    scenes.add_argument("--pairs", type=at_least(1), default=PAIRS, metavar="N", help=about)
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    place = place_of(arguments.corpus)
    if (
        isinstance(place, Path)
        and place.is_dir()
        and not (is_corpus(place) or (place / MANIFEST).exists())
        and _has_scenes(place)
    ):
        _score_scenes(arguments, place)
    else:
        _score_corpus(arguments)


def _has_scenes(place: Path) -> bool:
    return any(
        folder.images or "images.bin" in folder.others or "images.txt" in folder.others for folder in walk(place)
    )


def _score_scenes(arguments: argparse.Namespace, source: Path) -> None:
    from patchmill.features.describing import PhotoModel
    from patchmill.features.scoring import lines, score_scenes
    from patchmill.train.evaluate.models import Model

    if given := [name for name in ("split", "patches", "threshold") if getattr(arguments, name) is not None]:
        raise PatchmillError(f"--{given[0]} is for a corpus, but {source} holds photos; leave it out")
    placement, models = from_values(vars(arguments))[1], []
    for path in dict.fromkeys(arguments.models):
        network = Model.open(path, arguments.checkpoint).network_among(arguments.networks)
        models.append(PhotoModel.open(path, arguments.radii, placement, arguments.checkpoint, network))
    report = score_scenes(
        models, source, arguments.photos, arguments.max_keypoints, arguments.max_side, arguments.pairs
    )
    print_report(report, lines, as_json=arguments.json)


def _score_corpus(arguments: argparse.Namespace) -> None:
    from patchmill.train.evaluate.evaluation import assess, eval_set_for
    from patchmill.train.evaluate.holdout import leak
    from patchmill.train.evaluate.models import Model
    from patchmill.train.run.folder import RunFolder

    _, placement = from_values(vars(arguments))
    models = [Model.open(path, arguments.checkpoint) for path in dict.fromkeys(arguments.models)]
    runs = [RunFolder(model.path) for model in models if model.checkpoint]
    corpus, split = Corpus(arguments.corpus), arguments.split or "val"
    if runs and split not in corpus.splits:  # held-out identities are those of the corpus as the run knew it
        corpus = runs[0].open_corpus(arguments.corpus)
    eval_set, *_ = (eval_set_for(model.checkpoint, corpus, split) for model in models)
    if runs and (warning := leak(corpus, eval_set)):
        log.warning(f"{eval_set.description}: {warning}")
    describers = [model.describers(corpus, eval_set, placement, arguments.networks) for model in models]

    how, assessments, results = (arguments.patches, not arguments.no_benchmarks, arguments.threshold), {}, {}
    for model, (describer, unmasked) in zip(models, describers, strict=True):
        assessments[name := str(model.path)] = found = assess(describer, eval_set, *how)
        step = model.checkpoint.step if model.checkpoint else None
        results[name] = found.scores | {"step": step, "split": split, "held_out": eval_set.held_out}
        if unmasked is not None:
            assessments[f"{name} without masks"] = found = assess(unmasked, eval_set, *how)
            results[name]["without_masks"] = found.scores

    if len(models) == 1:
        print_report(results[name], lambda r: model_lines(name, r, eval_set.description), as_json=arguments.json)
        return
    (_, first), *others = assessments.items()
    report = {"models": results, "differences": {name: found.minus(first) for name, found in others}}
    print_report(report, lambda r: comparison_lines(r, eval_set.description), as_json=arguments.json)
