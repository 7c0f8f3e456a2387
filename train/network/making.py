"""The network that a run's settings describe."""

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.train.network.base import Network
from patchmill.train.network.descriptor_net import DescriptorNet
from patchmill.train.network.user_net import UserNet
from patchmill.train.settings import DESIGN, Settings, flag
from patchmill.train.user_code import Function, blamed, load, name_of


def new_network(
    settings: Settings, channels: int, shape: tuple[int, int], own: str | Function | None = None
) -> Network:
    """For patches of this many `channels`. `own` is the user's function, or its name, as the user gave it."""
    channels, (height, width) = 1 if settings.masks == "ignore" else channels, shape
    if own is not None:
        if ignored := [
            flag(name) for name in (*DESIGN, "dropout") if getattr(settings, name) != getattr(Settings, name)
        ]:
            log.info(f"--network has its own design, so {', '.join(ignored)} do not apply to it")
        make, name = load("--network", own), f"--network {name_of(own)}"
        with blamed(name):
            module = make(channels, height if height == width else (height, width))
        return UserNet(module, channels, (height, width), name)
    design = {name: getattr(settings, name) for name in DESIGN}
    try:
        return DescriptorNet(channels=channels, size=shape, dropout=settings.dropout, **design)
    except ValueError as error:
        raise PatchmillError(str(error)) from error
