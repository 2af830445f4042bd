"""Has pyarrow, Polars and DuckDB write a table of many types, and checks that Lockstep's outputs hold the same.

tables.py write FOLDER    makes WRITER.parquet
tables.py check FOLDER    reads WRITER.out.parquet, WRITER-shard.out.parquet and killed.out.parquet
"""

import datetime as dt
import decimal
import sys
import uuid
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = 3000
ADDED = ["error", "output", "finish_reason", "prompt_tokens", "completion_tokens"]


def thirds(first: Any, last: Any, kind: Any = None) -> Any:
    return pa.array([first, None, last] * (ROWS // 3), kind)


def write(folder: Path) -> None:
    shared = {
        "id": pa.array(range(ROWS), pa.int32()),
        "text": pa.array([f"row {i} é" for i in range(ROWS)], pa.large_string()),
        "u64": thirds(2**64 - 1, 0, pa.uint64()),
        "f32": thirds(0.1, float("inf"), pa.float32()),
        "flag": thirds(True, False),
        "bytes": thirds(b"\xff\0", b""),
        "money": thirds(decimal.Decimal("1.50"), decimal.Decimal("-2.25"), pa.decimal128(5, 2)),
        "day": thirds(dt.date(1900, 1, 1), dt.date(2030, 2, 3)),
        "at": thirds(1, 10**18, pa.timestamp("ns")),
        "zoned": thirds(1, 10**15, pa.timestamp("us", "Europe/Paris")),
        "time": thirds(1, 5, pa.time64("us")),
        "took": thirds([1], [], pa.list_(pa.duration("ms"))),
        "nested": thirds({"a": 1, "b": [{"c": b"x"}, None]}, {"a": None, "b": []}),
        "kind": thirds("x", "y").dictionary_encode(),
        "vector": thirds([1, 2], [3, 4], pa.list_(pa.float32(), 2)),
    }
    own = {
        "map": thirds([("a", 1)], [], pa.map_(pa.string(), pa.int64())),
        "uuid": thirds(uuid.UUID(int=5).bytes, uuid.UUID(int=7).bytes, pa.uuid()),
        "nothing": thirds(None, None),
    }
    pq.write_table(pa.table(shared | own), folder / "pyarrow.parquet", row_group_size=700)
    pl.DataFrame(pa.table(shared)).write_parquet(folder / "polars.parquet")
    more = """interval 3 day as span, '{"a":1}'::json as doc, map{1: [2]} as map, uuid() as uuid"""
    source = duckdb.from_arrow(pa.table(shared).drop_columns(["vector"]))
    source.select(f"*, {more}").write_parquet(str(folder / "duckdb.parquet"))


def read(writer: str, path: Path, ids: list[int]) -> Any:
    """Returns the types and the values of the input's columns, as their writer sees them."""
    if writer == "pyarrow":
        table = pq.read_table(path)
        table = table.drop_columns([name for name in ADDED if name in table.column_names])
        wanted = set(ids)
        return table.schema.types, [row for row in table.drop_columns("at").to_pylist() if row["id"] in wanted]
    if writer == "polars":
        frame = pl.read_parquet(path).drop(ADDED, strict=False).filter(pl.col("id").is_in(ids))
        return frame.schema, frame.rows()
    relation = duckdb.read_parquet(str(path)).filter(f"id in {tuple(ids)}")
    names = [name for name in relation.columns if name not in ADDED]
    cells = ", ".join(f'typeof("{name}"), "{name}"::varchar' for name in names)
    return names, relation.select(cells).fetchall()


def check(folder: Path) -> None:
    for writer in ("pyarrow", "polars", "duckdb"):
        for name in (writer, writer + "-shard"):
            out = folder / f"{name}.out.parquet"
            ids = pq.read_table(out, columns=["id"])["id"].to_pylist()
            assert ids == list(range(ROWS)) if name == writer else ROWS / 3 < len(ids) < ROWS * 2 / 3, name
            got, want = read(writer, out, ids), read(writer, folder / f"{writer}.parquet", ids)
            assert got[0] == want[0], (name, got[0], want[0])
            assert got[1] == want[1], (name, got[1][:3], want[1][:3])
            answers = pd.read_parquet(out, columns=ADDED)
            assert answers["error"].isna().all() and (answers["completion_tokens"] == 4).all(), name
            if writer != "duckdb":  # Polars cannot open a file that has DuckDB's intervals
                assert pl.read_parquet(out, columns=["output"])["output"].to_list() == list(answers["output"]), name
            assert duckdb.read_parquet(str(out)).select("output").fetchall() == [(x,) for x in answers["output"]], name
    assert pq.read_table(folder / "killed.out.parquet").equals(pq.read_table(folder / "pyarrow.out.parquet"))


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))
