"""Starting from another run's model: its weights and statistics, with a fresh optimiser and schedule."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.run.checkpoint import choose
from patchmill.train.run.folder import SETTINGS, RunFolder
from patchmill.train.settings import DESIGN


def inherited_design(init: Path, out: Path) -> dict[str, Any]:
    """The network's settings where none are given. A run that has begun resumes even if `init` has since gone."""
    begun = not init.exists() and (out / SETTINGS).is_file()
    settings = asdict(RunFolder(out).settings() if begun else choose(init, "best").settings)
    return {name: settings[name] for name in DESIGN}


def start_from(init: Path, net: DescriptorNet) -> None:
    checkpoint = choose(init, "best")
    theirs = checkpoint.network()
    for what, old, new in [
        ("--width", theirs.width, net.width),
        ("--head", theirs.head, net.head),
        ("patches of", "{}x{}".format(*theirs.size), "{}x{}".format(*net.size)),
        ("a channel count of", theirs.channels, net.channels),
    ]:
        if old != new:
            remedy = f"add {what} {old}, which overrides a preset's" if what[0] == "-" else "use a corpus like its own"
            raise PatchmillError(f"--init {init} has {what} {old}, but this run has {new}; {remedy}")
    net.load_state_dict(checkpoint.model)
    log.info(f"starting from the model of {init}, step {checkpoint.step:,}")
