"""The two files of an exported model: MODEL.onnx, and its facts in MODEL.json for programs that cannot read those."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import onnx

from patchmill.features.onnx_model import VERSION, VERSION_KEY
from patchmill.features.onnx_seal import has_seal, sealed
from patchmill.ingest.base.errors import PatchmillError
from patchmill.ingest.base.outputs import FOREIGN, Output
from patchmill.ingest.base.progress import log
from patchmill.train.export.facts import Facts
from patchmill.train.export.places import check_place

FORMAT = "patchmill-model"


class ModelFiles:
    """They replace only an export that shares one of the model's `fingerprints`. Make this before any work."""

    def __init__(self, out: Path, fingerprints: dict[str, str], overwrite: bool) -> None:
        if out.suffix.lower() != ".onnx":
            raise PatchmillError(f"the model's file must end in .onnx, unlike {out}")
        beside = out.with_suffix(".json")
        for path in out, beside:
            check_place(path)
        if beside.exists() and _loss_of_json(beside):  # the user did not name it, so not even `overwrite` takes it
            beside = Path(f"{out}.json")
            log.warning(f"{out.with_suffix('.json')} is another program's, so the model's facts go into {beside}")
        self.fingerprints = fingerprints
        self.json = Output(beside, _loss_of_json, overwrite, [out])
        self.onnx = Output(out, self._loss_of_onnx, overwrite, companion=self.json)

    def contents(self, model: onnx.ModelProto, facts: Facts) -> tuple[bytes, bytes]:
        """Of the ONNX file and of the JSON file. `model` gets the facts as its metadata."""
        facts = facts | self.fingerprints
        metadata = {name: value if isinstance(value, str) else json.dumps(value) for name, value in facts.items()}
        onnx.helper.set_model_props(model, metadata | {VERSION_KEY: str(VERSION)})
        data = sealed(model.SerializeToString())
        about = {"format": FORMAT, "version": VERSION, "onnx_sha256": hashlib.sha256(data).hexdigest()}
        return data, json.dumps(about | facts, indent=1).encode() + b"\n"

    def write(self, model: bytes, facts: bytes) -> None:
        with self.json.partial() as partial:
            partial.write_bytes(facts)  # first, so that a disk without room for both changes neither
            self.onnx.write_bytes(model)

    def _loss_of_onnx(self, path: Path) -> str | None:
        if not has_seal(data := path.read_bytes()):
            return "was written by another program, or by a Patchmill that did not record the run"
        if not any(fingerprint.encode() in data for fingerprint in self.fingerprints.values()):
            return "was exported from another run, or from a folder of another name"
        return None


def _loss_of_json(path: Path) -> str | None:
    """Ours only repeats what its ONNX file says."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads(path.read_bytes())["format"] == FORMAT:
            return None
    return FOREIGN
