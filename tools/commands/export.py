"""Write a trained model as one ONNX file, checked against PyTorch."""

import argparse
from dataclasses import replace
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.progress import log
from patchmill.tools.commands.model_arguments import add_model_arguments
from patchmill.train.settings import from_values


def similarity(text: str) -> float:
    if not -1 <= float(text) <= 1:
        raise argparse.ArgumentTypeError("must be from -1 to 1")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="MODEL.onnx")
    add("--channels", type=int, choices=[1, 2], default=1, help="2 takes a validity mask, if the model has learnt to")
    add("--threshold", type=similarity, metavar="X", help="to record, as `eval` prints it (default: the validation's)")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.train.engine import start_device
    from patchmill.train.export.threshold import Threshold, find_threshold
    from patchmill.train.run.checkpoint import choose

    try:
        from patchmill.train.export.onnx_file import export
    except ModuleNotFoundError as error:
        raise PatchmillError(f"export needs {error.name}; `pip install 'patchmill[export]'` brings it") from error

    _, placement = from_values(vars(arguments))
    start_device(replace(placement, device="cpu"))  # for the check; only computing a threshold takes a GPU
    out, channels, checkpoint = arguments.out, arguments.channels, choose(arguments.run, arguments.checkpoint)
    if out.is_dir() or (out.exists() and out.suffix != ".onnx"):
        raise PatchmillError(f"{out} exists, and is no .onnx file; name a new one")
    if channels > checkpoint.corpus["channels"]:
        raise PatchmillError("the model was trained without masks, so it takes one channel; leave out --channels 2")
    if channels < checkpoint.corpus["channels"]:
        log.info("the model was trained with masks: every pixel will be taken as valid (--channels 2 takes a mask)")

    if arguments.threshold is None:
        threshold = find_threshold(arguments.run, checkpoint, placement)
    else:
        threshold = Threshold(arguments.threshold, "given with --threshold")
    difference = export(checkpoint, out, channels, threshold)
    shape = ", ".join(map(str, (channels, *checkpoint.corpus["shape"])))
    print(f"{out}: the model of step {checkpoint.step:,}, for (batch, {shape}), within {difference:.1g} of PyTorch")
    if threshold.value is not None:
        print(f"match at a similarity of {threshold.value:.4f} or more: {threshold.source}")
