"""Choosing a decoder. DALI is trusted only once it has given torch's very bits, on this device and encoding."""

import math
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import format_bytes, log
from patchmill.ingest.corpus.lz4_blocks import compress
from patchmill.ingest.corpus.manifest import Encoding
from patchmill.pipeline.decoders.plain import StoredParcel, TorchDecoder
from patchmill.pipeline.decoders.staging import Staged, empty_rows
from patchmill.pipeline.stores.store import Decoder, DecoderError

TRIAL_ROWS = 32
DALI_BATCHES = 10


class Choice(NamedTuple):
    decoder: str
    reason: str


def dali_bytes(rows: int, channels: int, shape: tuple[int, int]) -> int:
    """What DALI holds on a GPU, outside torch's allocator: batches on their way, and those between its operators."""
    return DALI_BATCHES * 4 * rows * channels * math.prod(shape)


def choose_decoder(choice: str, device: torch.device, encoding: Encoding, rows: int, room: int) -> Choice:
    """The decoder for batches of `rows` from the shards, where the model leaves `room` bytes of the device.

    This logs nothing, and touches neither DALI nor the device.
    """
    check_decoder(choice)
    if choice != "auto":
        return Choice(choice, f"--decoder {choice} asks for it")
    if device.type != "cuda":
        return Choice("torch", "DALI gains nothing without a GPU")
    if encoding.codec != "lz4":
        return Choice("torch", "the shards are not compressed, so DALI would have nothing to do")
    if not _dali_installed():
        return Choice("torch", _how_to_install())
    needed = dali_bytes(rows, encoding.channels, encoding.shape)
    sizes = f"{format_bytes(needed)} of the {format_bytes(room)} that is free beside the model"
    if needed > room:
        return Choice("torch", f"DALI would need {sizes}")
    return Choice("dali", f"it inflates LZ4 on the GPU, in {sizes}")


def check_decoder(choice: str) -> None:
    if choice not in ("auto", "dali", "torch"):
        raise PatchmillError(f"the decoder cannot be {choice!r}; choose from auto, dali and torch")
    if choice == "dali" and not _dali_installed():
        raise PatchmillError(f"--decoder dali cannot be had: {_how_to_install()}; or use --decoder torch")


def open_decoder(name: str, encoding: Encoding, device: torch.device, optional: bool = False) -> Decoder:
    """An `optional` DALI gives way to torch if it fails."""
    try:
        return _checked_dali(encoding, device) if name == "dali" else TorchDecoder(device)
    except DecoderError as error:
        return fall_back(error, device, optional)


def fall_back(error: DecoderError, device: torch.device, optional: bool) -> Decoder:
    if not optional:
        raise PatchmillError(f"--decoder dali failed; --decoder torch gives the same batches. {error}") from error
    log.warning(f"FALLING BACK to the torch decoder, which gives the same batches: {error}")
    return TorchDecoder(device)


def _dali_installed() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None


def _how_to_install() -> str:
    return (
        "DALI is not installed. On Linux, `pip install 'patchmill[cuda12]'` or `'patchmill[cuda13]'` brings it, "
        f"whichever matches torch's CUDA ({torch.version.cuda or 'none here, so either'})"
    )


def _checked_dali(encoding: Encoding, device: torch.device) -> Decoder:
    plain, blocks = trial_batch(encoding, pinned=device.type == "cuda")
    try:
        from patchmill.pipeline.decoders.dali import DaliDecoder

        decoder = DaliDecoder(encoding, device)
    except Exception as error:  # a driver or a library that does not suit it may fail in any way
        raise DecoderError(f"starting DALI raised {type(error).__name__}: {error}") from error
    found = decoder.send(blocks if decoder.takes_blocks else plain).decode()
    wanted = StoredParcel(plain.tensors, None).decode()
    if (found.device, found.dtype) != (device, wanted.dtype) or not torch.equal(found.cpu(), wanted):
        decoder.close()
        raise DecoderError("DALI decoded a trial batch differently from torch")
    return decoder


def trial_batch(encoding: Encoding, pinned: bool) -> tuple[Staged, Staged]:
    """Made-up patches, plain and as LZ4 blocks. A corpus's own may lie far away, or hide a fused multiply-add."""
    random, plain = np.random.default_rng(0), empty_rows(encoding, TRIAL_ROWS, pinned=pinned)
    for array in (tensor.numpy() for tensor in plain):
        array[...] = (
            random.integers(0, 256, array.shape) if array.dtype == np.uint8 else random.normal(size=array.shape)
        )
    pixels = plain[0].numpy()
    pixels[::2, 1:] = pixels[::2, :1]  # something for LZ4 to find

    blocks, slots = compress(pixels), empty_rows(encoding, TRIAL_ROWS, pinned=pinned, blocks=True)[0]
    for slot, block in zip(slots.numpy(), blocks, strict=True):
        slot[: len(block)] = np.frombuffer(block, np.uint8)
    return Staged(plain), Staged([slots, *plain[1:]], np.array([len(block) for block in blocks], np.int64))
