"""What the users bring: a `.tracks` file to learn from, and a model that Patchmill did not make."""

import h5py
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from track_files import clip, references, save_tracks

BOARDS, BLOBS, DEGREES = ("007", "1e5", "08d", "5b6"), 6, (5, 25, 65)


def save_their_tracks(path, side=16, later=False):
    """Each blob has a reference, and a noisy view at each angle. A `later` file has only new views."""
    rng, sequences = np.random.default_rng(1 + later), {}
    for number, board in enumerate(BOARDS):
        ids = number * BLOBS + np.arange(BLOBS)
        if not later:
            sequences[board] = references(ids, 0)
        sequences[f"clip{later:d}_{board}"] = clip(np.tile(ids, len(DEGREES)), 0, np.repeat(DEGREES, BLOBS))
    patterns = np.random.default_rng(0).random((len(BOARDS) * BLOBS, side, side))
    with h5py.File(save_tracks(path, sequences), "r+") as file:
        for sequence in file["sequences"].values():
            del sequence["tracks/patches"]
            sequence["tracks/patches"] = np.float32(rng.normal(patterns[sequence["tracks/track_id"][:]], 0.3))
    return path


def save_their_model(path, side=16):
    """A random projection, whose descriptors are not of unit length."""
    weights = numpy_helper.from_array(np.float32(np.random.default_rng(0).normal(size=(side * side, 24))), "weights")
    graph = helper.make_graph(
        [helper.make_node("Flatten", ["x"], ["flat"]), helper.make_node("MatMul", ["flat", "weights"], ["y"])],
        "theirs",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", 1, side, side])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n", 24])],
        [weights],
    )
    onnx.save(helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)]), path)
