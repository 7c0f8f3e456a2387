"""Columns in the names of folders, as Hive, Spark, DuckDB and pyarrow write them: `board=07c/part-0.parquet`."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from patchmill.ingest.base.text import printable
from patchmill.ingest.sources.labels.names import Role, role_of

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(file: Path) -> dict[str, int | str | None]:
    """By all the folders above a file, so that it reads the same whether it is given alone or with its siblings."""
    values: dict[str, int | str | None] = {}
    for folder in Path(os.path.normpath(file.absolute())).parts[:-1]:
        if match := re.fullmatch(r"(\w+)=([^=]*)", printable(folder)):
            name, text = match[1], unquote(match[2], errors="backslashreplace")
            if not re.fullmatch(r"0|-?[1-9][0-9]*", text):  # 007 stays text, or it would join 7
                values[name] = None if text == _NULL else text
            elif role_of(name) is not Role.SPLIT:  # `partition=3` numbers a piece of the data, and names no split
                values[name] = int(text)
    return values
