"""A network of your own: a small residual one.

patchmill train corpus --out run --network examples/own_network.py:residual
patchmill eval run corpus --network examples/own_network.py:residual
"""

from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.change = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.GELU(),
            nn.Conv2d(channels, channels, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.change(x)


def residual(channels: int, size: int) -> nn.Module:
    """It gets the patches as they are stored, and Patchmill brings its 96 outputs to unit length."""
    return nn.Sequential(
        nn.GroupNorm(channels, channels),
        nn.Conv2d(channels, 24, 4, stride=4),
        Block(24),
        nn.MaxPool2d(2),
        Block(24),
        nn.Flatten(),
        nn.Linear(24 * (size // 8) ** 2, 96),
        nn.BatchNorm1d(96, affine=False),
    )
