"""One rank of several jobs in a row, which spares starting Python for each.

python rank_worker.py '[[PORT, [ARGUMENT, ...]], ...]'
"""

import json
import os
import sys

import torch

from patchmill.tools.cli import main
from patchmill.train import plan
from patchmill.train.engine import Engine, choose_engine


def interpreted(net, device, placement, *rest):
    if placement.kernels == "fast" and device.type == "cpu":
        return Engine(net, device, torch.float32, fast=True)
    return choose_engine(net, device, placement, *rest)


plan.choose_engine = interpreted
for port, arguments in json.loads(sys.argv[1]):
    os.environ["MASTER_PORT"] = str(port)
    if status := main(["train", *arguments]):
        sys.exit(status)
