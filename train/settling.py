"""From what a user asks for to the settings of a run. A run that has begun resumes with those that it stored."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from operator import eq
from pathlib import Path
from typing import Any

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.reading import Corpus
from patchmill.ingest.corpus.scenes import has_real_views
from patchmill.ingest.patch_kind import PatchKind
from patchmill.pipeline.augment import check_augmentation
from patchmill.pipeline.sampling.sampler import Sampler, drawable
from patchmill.train.evaluate.holdout import leak, training_sampler, validation_set
from patchmill.train.photo_recipe import PHOTO_PRESETS, following_the_run, photo_preset_for
from patchmill.train.run.checkpoint import Checkpoint
from patchmill.train.settings import DESIGN, PRESETS, UPRIGHT_ROTATION, Settings, flag, merged
from patchmill.train.user_code import name_of, same_name

CODE = "network", "loss"
"""These settings may name a user's function, or be one."""


def settle(
    presets: Sequence[str],
    given: Mapping[str, Any],
    corpus: Corpus,
    stored: Checkpoint | None = None,
    begun: Settings | None = None,
    origin: Checkpoint | None = None,
) -> tuple[Settings, Sampler]:
    """The settings, with the batch that this corpus can fill and the run's length in steps; and their sampler.

    `given` are the flags over the config file. `stored` is the checkpoint of the run that is to resume. `begun` are the
    settings of a run that ended before its first checkpoint, which starts again with them unless any others are named.
    `origin` is the model of a new run's --init.
    """
    given = {**given, **{name: name_of(given[name]) for name in CODE if given.get(name)}}
    default = default_presets(presets, corpus)
    same_presets = not presets or (stored and set(presets) - {"recipe"} == set(stored.presets) - set(default))
    if stored and same_presets:  # whatever those presets have since become
        values = merged(asdict(stored.settings), given)
    elif begun and not presets and given.keys().isdisjoint(asdict(begun)):
        values = asdict(begun)
    else:
        tuning = given.get("init") is not None
        beneath, named = ([_preset(name, corpus, tuning) for name in names] for names in (default, presets))
        values = merged(*beneath, _inherited(stored, (stored or origin) if tuning else None), *named, given)
    for name in CODE:
        if ":" in str(values.get(name)) and name not in given:
            raise PatchmillError(
                f"this run has a user's own {name}, and a checkpoint never runs code; give {flag(name)} again, or "
                f"{name}= in Python. It was {values[name]!r}"
            )
    if values.get("head") == "upright" and values.get("max_rotation") is None:
        values["max_rotation"] = UPRIGHT_ROTATION
    wanted = Settings.among(values)
    if not stored:
        check_augmentation(wanted.augment, "--augment")
        _check_geometry(wanted, corpus)
        _check_validation(wanted, corpus)

    sampler = training_sampler(corpus, wanted)
    steps = wanted.steps or wanted.epochs * sampler.steps_per_epoch
    return replace(wanted, identities=sampler.identities, confusers=sampler.confusers, steps=steps), sampler


def default_presets(presets: Sequence[str], corpus: Corpus) -> list[str]:
    """What lies beneath the named `presets`. All but `small` name a network, and so are a whole recipe."""
    return [default_preset(corpus)] if corpus.detector and set(presets) <= {"small"} else []


def default_preset(corpus: Corpus) -> str:
    return photo_preset_for(corpus.log_polar) if corpus.detector else "recipe"


def _preset(name: str, corpus: Corpus, tuning: bool) -> dict[str, Any]:
    if name not in PHOTO_PRESETS or "train" not in corpus.splits:
        return PRESETS[name]
    return following_the_run(PHOTO_PRESETS[name], len(drawable(corpus, "train")), tuning, has_real_views(corpus))


def _inherited(stored: Checkpoint | None, origin: Checkpoint | None) -> dict[str, Any]:
    """What holds unless a named preset or a flag differs: the window that a run chose, and the network of `--init`."""
    values = {"window": stored.settings.window} if stored else {}
    if origin is None:
        return values
    return values | {name: getattr(origin.settings, name) for name in (*DESIGN, "masks")}


def _check_geometry(settings: Settings, corpus: Corpus) -> None:
    for given, log_polar in settings.geometries().items():
        if not (settings.init and given.startswith("--head")):  # that one comes with the weights
            preset = "cartesian" if log_polar else "compact"
            PatchKind(log_polar=log_polar).check_corpus(given, corpus, f"use --preset {preset} for those")


def _check_validation(settings: Settings, corpus: Corpus) -> None:
    eval_set = validation_set(corpus) if settings.validate_every and "train" in corpus.splits else None
    if eval_set is not None and (flaw := leak(corpus, eval_set)):
        raise PatchmillError(
            f"{eval_set.description} cannot validate: {flaw}. Ingest the sources again with --split train, so that "
            "identities are held out; or train with --validate-every 0"
        )


def check_resumes(out: Path, stored: Checkpoint, settings: Settings, corpus: Corpus, extend: bool) -> None:
    """Refuse another corpus, or settings that differ from the stored ones in more than `--extend` allows."""
    old = stored.settings
    if extend and settings.steps == old.steps and settings.epochs > old.epochs:
        raise PatchmillError(
            f"--steps {settings.steps} overrides --epochs, so the run would be no longer; raise --steps"
        )
    extends = extend and settings.last_step > old.last_step
    differences = _differences(old, settings, ignored=("steps", "epochs") if extends else ())
    if stored.corpus["fingerprint"] != corpus.fingerprint:
        now = corpus.manifest.counts() | {"fingerprint": corpus.fingerprint}
        differences = [f"its corpus had {_summary(stored.corpus)}, but {corpus.path} has {_summary(now)}"]
    if differences:
        longer = "" if extends or settings.steps == old.steps else "; --extend lets a run go on to more steps"
        raise PatchmillError(
            f"{out} holds a run that was begun differently: {'; '.join(differences)}. "
            f"To resume it, give its corpus and leave its settings out. To start afresh, give another --out, and "
            f"--init {out} to go on from its model{longer}"
        )
    stored.kind.check_corpus(out, corpus, "to resume it, give its own corpus")  # the same pixels, declared anew
    if extends:
        log.info(
            f"extending the run from {old.steps:,} to {settings.steps:,} steps: the learning rate goes on from "
            f"{settings.learning_rate_at(stored.step):.3g}, where a run of that length would be, and falls to 0"
        )


def _differences(old: Settings, new: Settings, ignored: Sequence[str]) -> list[str]:
    found = []
    for name, was in asdict(old).items():
        now, same = getattr(new, name), same_name if name in CODE else eq
        if name not in ignored and not same(was, now):
            was, now = ("not given" if value is None else value for value in (was, now))
            found.append(f"{flag(name)} was {was} and is now {now}")
    return found


def _summary(facts: Mapping[str, Any]) -> str:
    return f"{facts['patches']:,} patches of {facts['identities']:,} identities, fingerprint {facts['fingerprint']}"
