"""What ingest says of its plan, and of the corpus that came of it."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from patchmill.ingest.base.labels import board_of
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.base.text import some_of
from patchmill.ingest.build.boards import stored_boards
from patchmill.ingest.build.plan import Plan
from patchmill.ingest.build.request import Request
from patchmill.ingest.corpus.files import table_from
from patchmill.ingest.corpus.reading import Corpus, Indices
from patchmill.ingest.sources.source import Source
from patchmill.ingest.sources.splits import chosen_split

NEARLY_ALL = 0.9
MANY_COPIES = 0.05
"""As a share of the patches that are not flat."""


def announce(plan: Plan, sources: Sequence[Source], request: Request) -> None:
    samples = plan.samples
    splits = Counter(split for split, label in zip(samples.splits, samples.labels, strict=True) if label is not None)
    size = format_bytes(sum(shard.size for shard in plan.shards))
    log.info(f"identities by split: {', '.join(f'{name} {n:,}' for name, n in splits.items()) or 'none'}; about {size}")
    for name in splits.keys() - {"train", "val", "test"}:
        log.warning(f"the split {name!r} is kept under that name: training draws only from train")
    for _, source, part in plan.rows.parts:
        declared = {part.split} if isinstance(part.split, str) else set(part.split or ())
        if chosen_split(source.path, request.split) == "train" and (held := sorted(declared - {"train"})):
            log.warning(f"{part.file} declares the split {', '.join(held)}, but --split puts it into train")
    if any(part.is_reference for _, _, part in plan.rows.parts) or (plan.base and plan.base.has_references):
        placed = set(zip(map(board_of, samples.labels), samples.splits, strict=True))
        counts = Counter(board for board, _ in placed | stored_boards(plan.base))
        if torn := some_of(sorted(board for board, count in counts.items() if board is not None and count > 1)):
            log.warning(
                f"the boards {torn} lie in several splits, but a reference serves only its own; see --val-boards"
            )
    if plan.respelled:
        label, spelled = next(iter(plan.respelled.items()))
        log.warning(f"{len(plan.respelled):,} labels join others that read the same, as {label!r} joins {spelled!r}")
    if plan.spaced_alike:
        pairs = some_of([f"{plan.labels[a]!r} and {plan.labels[b]!r}" for b, a in plan.spaced_alike.items()], 3)
        log.warning(f"these labels differ only in their spaces, and are separate identities: {pairs}")
    if (len(sources) > 1 or plan.base) and request.equal_labels == "same":
        if not all(source.local_labels for source in sources):
            log.info("equal labels in different sources of a split are one identity (see --equal-labels)")
        if local := some_of([str(source.path) for source in sources if source.local_labels]):
            log.info(f"the labels of {local} only count their own identities, so they join no other source's")


def last_look(corpus: Corpus) -> Iterator[str]:
    """Signs that a source was misread, whatever its format."""
    has_reference, not_flat = np.zeros(len(corpus), bool), []
    for number, shard in enumerate(corpus.manifest.shards):  # all of their indexes together would be large
        patches = table_from(corpus.folder.read(shard.patch_index))
        not_flat.append(patches["digest"].to_numpy()[~patches["flat"].to_numpy()])
        if "reference" in patches.column_names:
            samples = np.flatnonzero(corpus.shard_of == number)
            has_reference[samples.repeat(corpus.views[samples])[patches["reference"].to_numpy()]] = True
    for split in corpus.splits:
        identities = corpus.identities(split)
        views = corpus.views[identities]
        tracked = ~has_reference[identities] | (views > 1)  # a reference may await its tracks
        yield from (f"in {split}, {doubt}" for doubt in _odd_views(views[tracked]))
    digests = np.concatenate(not_flat)
    digests.sort()
    if (copies := np.count_nonzero(digests[1:] == digests[:-1])) > MANY_COPIES * len(digests):
        yield (
            f"{copies:,} of {corpus.views.sum():,} patches are exact copies of others, which flatters every score. "
            "If a source holds its patches twice, choose one set with --patches-key or --confusers-key, or leave a "
            f"file out; `patchmill inspect {corpus.path}` shows where they are"
        )


def _odd_views(views: Indices) -> Iterator[str]:
    singles, largest = np.count_nonzero(views == 1), np.sort(views)[-2:].sum()
    if len(views) > 2 and singles >= NEARLY_ALL * len(views):
        yield (
            f"{singles:,} of {len(views):,} identities have one view, and so nothing to match. If the labels number "
            "the rows, choose others with --labels-key; if the views lie along another axis, name it with --axes"
        )
    elif len(views) and largest >= NEARLY_ALL * views.sum():
        yield (
            f"one or two identities hold {largest:,} of the {views.sum():,} labelled patches. If the labels are a flag "
            "or a class, choose others with --labels-key or --confusers-key; if a row holds several views, give --axes"
        )
