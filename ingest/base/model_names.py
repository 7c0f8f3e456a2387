"""The models that go by a name. Training needs them too, and loads none of the code that describes photos."""

from pathlib import Path

PRETRAINED, ROOT_SIFT, PIXELS = NAMES = "pretrained", "rootsift", "pixels"

PRETRAINED_FOLDER = Path(__file__).parents[2] / "features" / PRETRAINED
"""It holds one model twice: as the ONNX file that describes, and as a checkpoint to train further and to export."""
PRETRAINED_ONNX, PRETRAINED_CHECKPOINT = PRETRAINED_FOLDER / "model.onnx", PRETRAINED_FOLDER / "best.pt"


def name_of_model(path: Path) -> str | None:
    """A path that exists comes before a name."""
    return str(path) if str(path) in NAMES and not path.exists() else None
