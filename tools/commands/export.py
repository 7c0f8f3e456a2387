"""Write a trained model as one ONNX file, checked against PyTorch. It takes patches, or a whole photo."""

import argparse
from dataclasses import replace
from pathlib import Path

from patchmill.ingest.base.entry import add_overwrite
from patchmill.ingest.base.errors import PatchmillError, needing_the_extra
from patchmill.ingest.base.progress import log
from patchmill.tools.commands.model_arguments import (
    OWN_NETWORK,
    add_checkpoint,
    model_options,
    placement_of,
    similarity,
)
from patchmill.train.settings import add_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's folder, a checkpoint, or `pretrained`")
    add("--out", type=Path, required=True, metavar="MODEL.onnx", help="the file to write; MODEL.json goes beside it")
    about = "put the detector and the cutter into the file, which then takes a photo and gives its features"
    add("--whole-image", action="store_true", help=about)
    add_overwrite(parser)
    add_checkpoint(parser)
    add("--network", metavar="FILE.py:NAME", help=OWN_NETWORK)
    about = "fp16 halves the weights for a GPU, and keeps the input and the output in float32 (default: fp32)"
    add("--precision", dest="file_precision", choices=["fp32", "fp16"], default="fp32", help=about)
    about = "2 makes the file take a validity mask, if the model has learnt to use one (default: 1)"
    add("--channels", type=int, choices=[1, 2], default=1, help=about)
    about = "the similarity to record as the threshold, as `eval` prints it (default: computed on the validation set)"
    add("--threshold", type=similarity, metavar="X", help=about)
    add_flags(parser, ["device", "kernels", "threads"])
    parser.set_defaults(command=command)


def command(arguments: argparse.Namespace) -> None:
    from patchmill.train.engine import start_device
    from patchmill.train.export.facts import facts_of
    from patchmill.train.export.threshold import Threshold, find_threshold
    from patchmill.train.run.checkpoint import choose

    with needing_the_extra("export"):
        from patchmill.train.export.model_files import ModelFiles
        from patchmill.train.export.onnx_file import export

    # The check runs on the CPU. Only computing a threshold takes a GPU.
    start_device(replace(placement_of(arguments), device="cpu"))
    out, channels, checkpoint = arguments.out, arguments.channels, choose(arguments.run, arguments.checkpoint)
    files = ModelFiles(out, checkpoint.fingerprints(arguments.run), arguments.overwrite)
    net = checkpoint.network(arguments.network)
    whole = None
    if arguments.whole_image:
        with needing_the_extra("photos"):
            from patchmill.train.export.whole_image.exporting import WholeImage
        whole = WholeImage(net, channels)
    if channels > net.channels:
        raise PatchmillError("the model was trained without masks, so it takes one channel; leave out --channels 2")
    if channels < net.channels and not whole:
        log.info("the model was trained with masks: every pixel will be taken as valid (--channels 2 takes a mask)")

    if arguments.threshold is None:
        threshold = find_threshold(arguments.run, checkpoint, channels, model_options(arguments))
    else:
        threshold = Threshold(arguments.threshold, "given with --threshold")
    difference = export(net, files, facts_of(net, channels, threshold, checkpoint), arguments.file_precision, whole)
    shape = ", ".join(map(str, (channels, *checkpoint.corpus["shape"])))
    takes = "whole photos, checked against `describe` and" if whole else f"(batch, {shape}),"
    print(f"{out}: the model of step {checkpoint.step:,}, for {takes} within {difference:.1g} of PyTorch")
    if threshold.value is not None:
        interval = " (95% interval {:.4f} to {:.4f})".format(*threshold.interval) if threshold.interval else ""
        print(f"match at a similarity of {threshold.value:.4f} or more{interval}: {threshold.source}")
