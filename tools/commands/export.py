"""Write a trained model as one ONNX file, checked against PyTorch."""

import argparse
from dataclasses import replace
from pathlib import Path

from patchmill.ingest.base.errors import PatchmillError, needing_the_extra
from patchmill.ingest.base.progress import log
from patchmill.tools.commands.model_arguments import add_model_arguments, similarity
from patchmill.train.settings import from_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, precision=False)
    add = parser.add_argument
    about = "fp16 is for GPUs, and keeps float32 at both ends; any other gives a float32 file (default: fp32)"
    add("--precision", choices=["fp32", "fp16", "auto", "bf16", "fp64"], default="auto", help=about)
    add("--out", type=Path, required=True, metavar="MODEL.onnx")
    add("--channels", type=int, choices=[1, 2], default=1, help="2 takes a validity mask, if the model has learnt to")
    add("--threshold", type=similarity, metavar="X", help="to record, as `eval` prints it (default: computed)")
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.train.engine import start_device
    from patchmill.train.export.facts import facts_of
    from patchmill.train.export.threshold import Threshold, find_threshold
    from patchmill.train.run.checkpoint import choose

    with needing_the_extra("export"):
        from patchmill.train.export.onnx_file import export

    half = arguments.precision == "fp16"
    _, placement = from_values(vars(arguments) | ({"precision": "auto"} if half else {}))
    start_device(replace(placement, device="cpu"))  # for the check; only computing a threshold takes a GPU
    out, channels, checkpoint = arguments.out, arguments.channels, choose(arguments.run, arguments.checkpoint)
    net = checkpoint.network(arguments.network)
    if channels > net.channels:
        raise PatchmillError("the model was trained without masks, so it takes one channel; leave out --channels 2")
    if channels < net.channels:
        log.info("the model was trained with masks: every pixel will be taken as valid (--channels 2 takes a mask)")

    if arguments.threshold is None:
        threshold = find_threshold(arguments.run, checkpoint, channels, placement, arguments.network)
    else:
        threshold = Threshold(arguments.threshold, "given with --threshold")
    with needing_the_extra("export"):
        difference = export(net, out, facts_of(net, channels, threshold, checkpoint), "fp16" if half else "fp32")
    shape = ", ".join(map(str, (channels, *checkpoint.corpus["shape"])))
    print(f"{out}: the model of step {checkpoint.step:,}, for (batch, {shape}), within {difference:.1g} of PyTorch")
    if threshold.value is not None:
        interval = " (95% interval {:.4f} to {:.4f})".format(*threshold.interval) if threshold.interval else ""
        print(f"match at a similarity of {threshold.value:.4f} or more{interval}: {threshold.source}")
