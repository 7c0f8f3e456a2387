"""Which of a folder's files are its data, where the program that wrote it says so."""

import json
import re
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from patchmill.ingest.base.errors import DamagedSourceError

BOOKKEEPING = {"_metadata", "_common_metadata", "_delta_log", "_temporary", "_SUCCESS"}
"""Beside Parquet files, and sometimes in that format itself."""


def believed(root: Path, folders: list[str], files: list[str]) -> list[str]:
    """The files, by their paths inside `root`, as the folders' own lists have them: also those that are missing."""
    for folder in reversed(folders):  # an outer list has the last word
        try:
            files = _believed(root / folder, f"{folder}/".lstrip("/"), files)
        except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise DamagedSourceError(
                f"{root / folder} lists its own files, but the list cannot be read ({error}); copy or save it again"
            ) from error
    return files


def _believed(folder: Path, prefix: str, files: list[str]) -> list[str]:
    def only(names: list[str], suffix: str) -> list[str]:
        if outside := [name for name in names if name.startswith("/") or ".." in name.split("/")]:
            raise ValueError(f"{outside[0]} lies outside it")
        others = [file for file in files if not (file.startswith(prefix) and file.endswith(suffix))]
        return others + [prefix + name for name in dict.fromkeys(names)]

    def without(unwanted: list[str]) -> list[str]:
        return list(set(files) - set(unwanted))

    if (folder / "state.json").is_file() and b'"_data_files"' in (state := (folder / "state.json").read_bytes()):
        return only([entry["filename"] for entry in json.loads(state)["_data_files"]], ".arrow")
    if (folder / "dataset_info.json").is_file():  # Hugging Face's `map` and `filter` leave their results beside it
        return without([file for file in files if re.fullmatch(rf"{re.escape(prefix)}cache-\w+\.arrow", file)])
    if (folder / "dataset_dict.json").is_file():
        splits = tuple(f"{prefix}{name}/" for name in json.loads((folder / "dataset_dict.json").read_bytes())["splits"])
        return only([file.removeprefix(prefix) for file in files if file.startswith(splits)], ".arrow")
    if (folder / "_metadata").is_file():
        summary = pq.read_metadata(pa.BufferReader((folder / "_metadata").read_bytes()))
        listed = [summary.row_group(n).column(0).file_path for n in range(summary.num_row_groups)]
        return only(listed, ".parquet") if listed and all(listed) else files
    if (folder / "_delta_log").is_dir():  # Delta Lake keeps the files of earlier versions
        lines = (line for log in sorted(folder.glob("_delta_log/*.json")) for line in log.read_bytes().splitlines())
        last = {item["path"]: verb for line in lines for verb, item in json.loads(line).items() if "path" in item}
        return without([prefix + unquote(name) for name, verb in last.items() if verb != "add"])
    return files
