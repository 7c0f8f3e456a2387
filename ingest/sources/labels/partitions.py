"""Columns in the names of folders, as Hive, Spark, DuckDB and pyarrow write them: `board=07c/part-0.parquet`."""

import os
import re
from pathlib import Path

import pyarrow as pa

from patchmill.ingest.base.names import printable
from patchmill.ingest.sources.labels.names import Role, role_of


def partition_of(file: Path) -> dict[str, int | str | None]:
    """By all the folders above a file, so that it reads the same whether it is given alone or with its siblings."""
    folders = map(printable, Path(os.path.normpath(file.absolute())).parts[:-1])
    steps = {step.partition("=")[0]: step for step in folders if re.fullmatch(r"\w+=[^=]*", step)}
    if not steps:
        return {}
    import pyarrow.dataset as ds  # slow to import, and seldom needed

    # As text, since a guess at the type would make one label of 007 and 7.
    hive = ds.HivePartitioning(pa.schema([(name, pa.string()) for name in steps]))
    try:
        found = ds.get_partition_keys(hive.parse("".join(f"{step}/" for step in steps.values())))
    except pa.ArrowInvalid:  # a % that escapes nothing: this is not a partition's name
        return {}
    values = {name: int(v) if re.fullmatch(r"0|-?[1-9][0-9]*", v or "") else v for name, v in found.items()}
    # `partition=3` numbers a piece of the data, and does not name a split.
    return {name: v for name, v in values.items() if not (isinstance(v, int) and role_of(name) is Role.SPLIT)}
