"""A loss of your own, from pytorch-metric-learning (`pip install pytorch-metric-learning`).

patchmill train corpus --out run --loss examples/own_loss.py:multi_similarity
"""

from pytorch_metric_learning import losses, miners
from torch import Tensor

LOSS, MINER = losses.MultiSimilarityLoss(), miners.MultiSimilarityMiner()


def multi_similarity(descriptors: Tensor, labels: Tensor) -> Tensor:
    """The descriptors have unit length. Each confuser has a negative label to itself."""
    return LOSS(descriptors, labels, MINER(descriptors, labels))
