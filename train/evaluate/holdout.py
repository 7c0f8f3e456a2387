"""Which identities train, and which score the training. It depends on the corpus alone, so seeds compare."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.wording import counted
from patchmill.ingest.corpus.reading import Corpus, Indices, groups
from patchmill.pipeline.sampling import chance
from patchmill.pipeline.sampling.sampler import Draw, References, Sampler, drawable, join, patches_of
from patchmill.train.settings import Settings

HELD_SHARE = 0.1
MOST_HELD = 4096
"""More identities than this would never all be in a validation sample."""
FEWEST_BOARDS = 5
SAMPLE_VIEWS = 4
FEWEST_TO_JUDGE = 20
"""With fewer labels in two splits, the pixels cannot tell whether they name the same things."""


@dataclass(frozen=True)
class EvalSet:
    """Identities and blocks of confusers to score a model on."""

    identities: Indices
    blocks: Indices
    split: str
    held_out: bool
    description: str
    left_out: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    """The split's identities that are in train too."""

    def sample(self, corpus: Corpus, patches: int, references: bool = False) -> Draw:
        """A fixed sample of at most `patches`: up to four views an identity, and up to a fifth confusers.

        With `references`, it is of the identities that have one, which is among their views.
        """
        available = int(corpus.views[self.blocks].sum())
        confusers = np.sort(chance.permutation(chance.key("sample", "confusers"), available)[: patches // 5])
        shuffled, key = self.shuffled(), chance.key("sample", "views")
        if references:
            known = References(corpus)
            shuffled = known.paired(shuffled)
            sizes, views = 1 + known.image_patches[shuffled], known.choose(key, shuffled, SAMPLE_VIEWS)
        else:
            sizes, views = corpus.views[shuffled], chance.choose(key, corpus.views[shuffled], SAMPLE_VIEWS)
        counts = np.minimum(sizes, SAMPLE_VIEWS)
        fitting = max(2, np.searchsorted(np.cumsum(counts), patches - len(confusers), "right"))
        distinct = views[:fitting][np.arange(SAMPLE_VIEWS) < counts[:fitting, None]]
        return join((shuffled[:fitting].repeat(counts[:fitting]), distinct), patches_of(corpus, self.blocks, confusers))

    def shuffled(self) -> Indices:
        return self.identities[chance.permutation(chance.key("sample", "identities"), len(self.identities))]

    def has_references(self, corpus: Corpus) -> bool:
        """Whether enough of its identities have a reference to be scored by them."""
        return corpus.has_references and len(References(corpus).paired(self.identities)) >= 2


def split_set(corpus: Corpus, split: str) -> EvalSet:
    identities = drawable(corpus, split)
    if len(identities) < 2:
        raise PatchmillError(f"the {split} split of {corpus.path} needs two identities with two views to be scored")
    blocks, learnt = corpus.confuser_blocks(split), _in_train_too(corpus, split)
    unseen = np.setdiff1d(identities, learnt)
    if not len(learnt) or len(unseen) < max(2, len(identities) / 2):  # the rest would no longer stand for the split
        return EvalSet(identities, blocks, split, False, f"the {split} split")
    description = f"the {split} split, but for the {len(learnt):,} of its identities that are in train too"
    return EvalSet(unseen, blocks, split, False, description, learnt)


def validation_set(corpus: Corpus) -> EvalSet | None:
    """The val split; failing that, identities held out of train; None where even those are too few."""
    if "val" in corpus.splits and len(drawable(corpus, "val")) >= 2:
        return split_set(corpus, "val")
    identities = drawable(corpus, "train")
    if len(identities) < 4:
        return None
    wanted = min(MOST_HELD, max(2, math.ceil(HELD_SHARE * len(identities))))
    boards = _whole_boards(corpus, identities, wanted)
    if boards:
        held, how = np.concatenate(boards), counted(len(boards), "whole board")
    else:
        held = identities[chance.permutation(chance.key("holdout"), len(identities))[:wanted]]
        how = "chosen singly, for want of enough boards"
    description = f"{len(held):,} of the {len(identities):,} identities in train ({how})"
    return EvalSet(np.sort(held), np.empty(0, np.int64), "train", True, description)


def _whole_boards(corpus: Corpus, identities: Indices, wanted: int) -> list[Indices]:
    """Blobs of one board share their surroundings, so only unseen boards give an honest score."""
    names = corpus.index["board"].take(identities).combine_chunks().dictionary_encode()
    if len(names.dictionary) < FEWEST_BOARDS:
        return []
    members = {code: identities[among] for code, among in groups(names.indices.fill_null(-1).to_numpy())}
    boards: list[Indices] = []
    held = 0
    for code, _ in sorted(enumerate(names.dictionary.to_pylist()), key=lambda board: chance.key("holdout", board[1])):
        if held < wanted and held + len(members[code]) <= len(identities) // 4:
            boards.append(members[code])
            held += len(members[code])
    return boards if held >= max(2, wanted // 2) else []


def training_sampler(corpus: Corpus, settings: Settings) -> Sampler:
    if "train" not in corpus.splits:
        raise PatchmillError(f"{corpus.path} has no train split, only {', '.join(corpus.splits)}; see `ingest --split`")
    eval_set = validation_set(corpus) if settings.validate_every else None
    sampler = Sampler(
        corpus,
        identities=settings.identities,
        views=settings.views,
        confusers=settings.confusers,
        seed=settings.seed,
        exclude=eval_set.identities if eval_set is not None and eval_set.held_out else (),
        references=settings.follows_references,
    )
    if sampler.identities == 1 and sampler.confusers == 0:
        raise PatchmillError("a batch of one identity and no confusers has no negatives to learn from; it needs more")
    return sampler


def leak(corpus: Corpus, eval_set: EvalSet) -> str | None:
    """What to say of a set whose identities are in train too, and were too many to leave out."""
    shared = np.isin(eval_set.identities, _in_train_too(corpus, eval_set.split)).sum()
    return f"{shared:,} of its identities are in train too, which flatters a model trained there" if shared else None


def _in_train_too(corpus: Corpus, split: str) -> Indices:
    """A split's identities that have a namesake in train, unless the pixels show that each numbers its own."""

    def by_name(split: str) -> dict[tuple[object, ...], int]:
        samples = corpus.identities(split)
        names = zip(*(corpus.index[name].take(samples).to_pylist() for name in ("label", "scope")), strict=True)
        return dict(zip(names, samples.tolist(), strict=True))

    def read(rows: NDArray[Any]) -> NDArray[Any]:
        samples = pairs.ravel()[rows]
        return corpus.excerpt(samples).gather(samples, corpus.views[samples] - 1).pixels

    none = np.empty(0, np.int64)
    if split == "train" or "train" not in corpus.splits:
        return none
    trained = by_name("train")
    pairs = np.array([(trained[name], sample) for name, sample in by_name(split).items() if name in trained])
    if not len(pairs):
        return none
    if len(pairs) < min(FEWEST_TO_JUDGE, len(corpus.identities(split)) / 2):  # the split can spare them
        return pairs[:, 1]
    from patchmill.ingest.build.likeness import are_alike  # here, since most runs need none of ingest's code

    labels, origins = np.divmod(np.arange(pairs.size), 2)
    return pairs[:, 1] if are_alike(labels, origins, read, corpus.log_polar) else none
