"""A checkpoint: tensors and plain values in torch's zip format, loaded without unpickling code."""

import io
import os
import textwrap
import zipfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.model_names import NAMES, PRETRAINED, PRETRAINED_CHECKPOINT, name_of_model
from patchmill.ingest.base.progress import log
from patchmill.ingest.corpus.manifest import is_corpus
from patchmill.ingest.patch_kind import PatchKind
from patchmill.train.network.base import Network
from patchmill.train.network.making import new_network
from patchmill.train.run.fingerprints import fingerprints_of
from patchmill.train.run.migration import migrated
from patchmill.train.settings import Settings
from patchmill.train.user_code import Function

FORMAT = "patchmill-checkpoint"
VERSION = 3

LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"
REMEDY = "give the --out folder of a `patchmill train`, or `pretrained`"


class DamagedCheckpointError(PatchmillError):
    pass


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """There is no random state to keep: batches, augmentation and dropout are functions of the seed and the step."""

    step: int
    settings: Settings
    presets: list[str] = field(default_factory=list)
    """The names of those that the run began with, other than the default."""
    corpus: dict[str, Any]
    """Its `fingerprint`, `shape`, `channels`, `log_polar`, `declared` (that geometry), `radii`, `detector`, counts."""
    model: dict[str, Tensor]
    optimizer: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    first_model: dict[str, Tensor] = field(default_factory=dict)
    """The weights that the run began with, if it is to blend them back in."""
    skipped_in_a_row: int = 0
    scores: dict[str, float] | None = None
    """The validation at this step, if there was one."""

    def to_bytes(self) -> bytes:
        content = _on_cpu({"format": FORMAT, "version": VERSION, **vars(self), "settings": self.settings.handed_on()})
        buffer = io.BytesIO()
        torch.save(content | {"checksum": _checksum(content)}, buffer)
        return buffer.getvalue()

    @classmethod
    def load(cls, path: Path) -> Self:
        data = path.read_bytes()
        if path.suffix != ".pt" and not zipfile.is_zipfile(path):
            raise PatchmillError(f"{path} is not a checkpoint; give a run's folder, or a .pt file from one")
        try:
            content = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        except Exception as error:  # torch has no one type for a file that it cannot read
            raise DamagedCheckpointError(
                f"{path} is damaged or cut short, or holds code, which is never loaded"
            ) from error
        if not isinstance(content, dict) or content.get("format") != FORMAT:
            raise DamagedCheckpointError(f"{path} is not a Patchmill checkpoint")
        if isinstance(version := content.get("version"), int) and version > VERSION:
            raise PatchmillError(
                f"{path} has checkpoint format version {version}, which is newer than the {VERSION} that this "
                "Patchmill reads; upgrade Patchmill"
            )
        if content.pop("checksum", None) != _checksum(content):  # torch itself loads a flipped bit without a word
            raise DamagedCheckpointError(f"{path} is damaged: it fails its checksum")
        del content["format"], content["version"]
        return cls(**migrated(content))

    @property
    def channels(self) -> int:
        """The model's: 2 if it has learnt to use masks."""
        return 1 if self.settings.masks == "ignore" else int(self.corpus["channels"])

    @property
    def kind(self) -> PatchKind:
        """The patches that the model learnt from."""
        log_polar, radii = self.corpus["log_polar"], self.corpus["radii"]
        # Ingest assumes Cartesian patches where nothing speaks for log-polar ones, so only the settings bear that out.
        meant = set(self.settings.geometries().values()) or {True}
        known = self.corpus["declared"] or meant == {log_polar}
        return PatchKind(tuple(self.corpus["shape"]), log_polar if known else None, radii and tuple(radii))

    def fingerprints(self, run: Path) -> dict[str, str]:
        """`run` is the folder or the file that it was read from."""
        return fingerprints_of(run, self.settings, self.corpus["fingerprint"], self.model)

    def network(self, own: str | Function | None = None) -> Network:
        """A checkpoint never runs code, so a user's `own` network must be given again."""
        if own is None and (recorded := self.settings.network) is not None:
            raise PatchmillError(
                "this model is a user's own network, and a checkpoint never runs code; give --network, or network= in "
                f"Python, which was {recorded!r} in its training"
            )
        if own is not None and self.settings.network is None:
            raise PatchmillError("this model is Patchmill's own network; leave out --network")
        with torch.random.fork_rng(devices=[]):
            net = new_network(self.settings, self.corpus["channels"], self.corpus["shape"], own)
        self.fill(net)
        net.trained_on = self.corpus | asdict(self.kind)
        return net

    def fill(self, net: Network) -> None:
        """Give `net` these weights and statistics."""
        try:
            net.load_state_dict(self.model)
        except RuntimeError as error:
            differences = textwrap.shorten(str(error).partition("\n")[2], 400, placeholder=" …")
            raise PatchmillError(f"the checkpoint's weights are not those of this network: {differences}") from error


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _on_cpu(item) for name, item in value.items()}
    return value.detach().cpu() if isinstance(value, Tensor) else value


def _checksum(value: object) -> str:
    if isinstance(value, dict):
        value = [(name, _checksum(item)) for name, item in value.items()]
    elif isinstance(value, Tensor):
        value = (
            tuple(value.shape),
            xxhash.xxh3_64_hexdigest(value.flatten().contiguous().view(torch.uint8).numpy().tobytes()),
        )
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())


def if_whole(path: Path) -> Checkpoint | None:
    with suppress(FileNotFoundError, DamagedCheckpointError):
        return Checkpoint.load(path)
    return None


def latest(run: Path) -> Checkpoint | None:
    """The newest whole checkpoint, to resume from. A kill between two renames leaves only the previous one."""
    damage = []
    for path in run / LAST, run / PREVIOUS:
        try:
            checkpoint = Checkpoint.load(path)
        except FileNotFoundError:
            continue
        except DamagedCheckpointError as error:
            damage.append(str(error))
            continue
        if damage:
            log.warning(f"{damage[0]}; using {path}, of step {checkpoint.step:,}")
        return checkpoint
    if damage:
        raise DamagedCheckpointError(f"{', and '.join(damage)}; restore a copy, or train afresh into another folder")
    return None


def choose(run: Path, which: str) -> Checkpoint:
    if which not in ("best", "last"):
        raise PatchmillError(f"the checkpoint cannot be {which!r}; choose best or last")
    if (name := name_of_model(run)) == PRETRAINED:
        return Checkpoint.load(PRETRAINED_CHECKPOINT)
    if name:
        raise PatchmillError(f"{name} is a baseline, and has no network to train, load or export; {REMEDY}")
    if not run.exists():
        raise PatchmillError(f"{run} does not exist; {REMEDY}")
    if str(run) in NAMES and not (run.is_file() or any((run / file).exists() for file in (BEST, LAST, PREVIOUS))):
        raise PatchmillError(f"the folder {run} is no run, and hides the model of that name; rename the folder")
    if is_corpus(run):
        raise PatchmillError(f"{run} is a corpus, where a run belongs; the run comes first")
    if run.is_file():
        return Checkpoint.load(run)
    if which == "best" and (run / BEST).exists():
        best = Checkpoint.load(run / BEST)
        if best.step == 0:
            log.warning(
                f"the best model of {run} is still the one that it began with, as the run is unfinished or has not "
                f"improved on it; name {run / LAST} to use the trained weights"
            )
        return best
    try:
        checkpoint: Checkpoint | None = Checkpoint.load(run / LAST)  # if it is damaged, no older model stands in
    except FileNotFoundError:
        checkpoint = latest(run)
    if checkpoint is None:
        raise PatchmillError(f"{run} holds no {which} checkpoint; {REMEDY}")
    if which == "best" and checkpoint.scores:
        raise PatchmillError(f"{run} has lost its {BEST}; restore that, or name {run / LAST} to use the last model")
    if which == "best":
        log.warning(f"{run} has not been validated, so it has no best checkpoint; using the last")
    return checkpoint


def load_model(
    run: str | os.PathLike[str],
    checkpoint: str = "best",
    *,
    device: str | torch.device = "cpu",
    network: str | Function | None = None,
) -> Any:
    """The network of a run's "best" or "last" checkpoint, of a checkpoint file or of "pretrained", in evaluation mode.

    It is a `DescriptorNet`, unless the run trained a user's own `network`, which must be given again.
    """
    chosen = choose(Path(run), checkpoint)
    net = chosen.network(network)
    net.fingerprints = chosen.fingerprints(Path(run))
    return net.to(device).eval()
