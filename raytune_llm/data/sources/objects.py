"""A dataset that is given as a Python object.

Its rows are written to a temporary file on the driver, and are then read as any file's are. So they
make the same run as a file, and a job stays small enough to send to every process.
"""

import base64
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
from pyarrow.fs import LocalFileSystem

from raytune_llm.config.objects import current_objects
from raytune_llm.data.images.access import as_png
from raytune_llm.data.rows.columns import Columns
from raytune_llm.data.sources.columnar import may_hold_images
from raytune_llm.data.sources.files import DataFile
from raytune_llm.errors import BadRow, UserError, first_line

_ROWS_AT_ONCE = 64


def object_file(
    name: str, splits: tuple[str, ...], columns: Columns, limit: int | None
) -> DataFile:
    """The file of the object that `name` stands for. It lasts as long as the call of the API."""
    objects, key = current_objects(name), (name, splits, columns, limit)
    if key not in objects.made:
        given = _split_of(name, objects.by_name[name], splits)
        folder = objects.cleanup.enter_context(tempfile.TemporaryDirectory(prefix="raytune-llm-"))
        try:
            if (tables := _tables_of(given, limit)) is not None:
                _write_arrow(tables, path := Path(folder, "rows.arrow"))
            else:
                rows = as_json(name, given, columns, limit)
                _write_json(rows, path := Path(folder, "rows.json"))
        except UserError:
            raise
        except OSError as error:
            raise UserError(
                f"Cannot copy {name} to {folder}: {first_line(error)}\nTMPDIR sets that place."
            ) from None
        except Exception as error:  # its `map` or its transform may raise anything
            raise UserError(f"Cannot read {name}: {first_line(error)}") from error
        size, images = path.stat().st_size, str(Path.cwd())
        objects.made[key] = DataFile(LocalFileSystem(), str(path), name, size, images)
    return objects.made[key]


def has_splits(name: str) -> bool:
    return _is(current_objects(name).by_name[name], "datasets", "DatasetDict")


def _is(value: Any, module: str, kind: str) -> bool:
    """Without importing that library, which the user has done if this is one of its objects."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], kind))


def _split_of(name: str, given: Any, splits: tuple[str, ...]) -> Any:
    if not _is(given, "datasets", "DatasetDict"):
        return given
    if chosen := [split for split in splits if split in given]:
        return given[chosen[0]]
    raise UserError(
        f"{name} has no split {' or '.join(splits)}. Give one of its own: "
        f"{', '.join(map(str, given))}."
    )


def _tables_of(given: Any, limit: int | None) -> Iterable[pa.Table] | None:
    """None unless its rows are Arrow's. Those keep their images undecoded."""
    if isinstance(given, pa.Table):
        return [given.slice(0, limit)]
    if not _is(given, "datasets", "Dataset") or given.format["type"] == "custom" or not len(given):
        return None  # a transform makes its rows in Python
    shown = None if given.format["output_all_columns"] else given.format["columns"]
    first = given.take(limit) if limit and limit < len(given) else given
    return first.with_format("arrow", columns=shown).iter(_ROWS_AT_ONCE)


def _write_arrow(tables: Iterable[pa.Table], path: Path) -> None:
    first = next(rest := iter(tables))
    with pa.ipc.new_stream(str(path), first.schema) as writer:
        writer.write_table(first)
        for table in rest:
            writer.write_table(table)


def _write_json(rows: Iterable[str], path: Path) -> None:
    """As an array, so that messages count rows and not lines."""
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write("[\n")
        file.writelines(f"{',' * (number > 0)}{row}\n" for number, row in enumerate(rows))
        file.write("]\n")


def as_json(name: str, given: Any, columns: Columns, limit: int | None) -> Iterator[str]:
    from_arrow = _is(given, "ray.data", "Dataset")
    for number, row in enumerate(islice(_rows_of(name, given), limit), 1):
        if not isinstance(row, Mapping):
            raise UserError(
                f"{name}, row {number} is a {type(row).__name__}, and not a dict. To mix rows with "
                "other datasets, put them in a list of their own."
            )
        cells = {}
        for column, cell in row.items():
            try:
                cells[str(column)] = _plain(cell, may_hold_images(columns, str(column)), from_arrow)
            except (BadRow, RecursionError) as error:
                cause = error.detail if isinstance(error, BadRow) else "it holds itself"
                raise UserError(f"{name}, row {number}, `{column}`: {cause}.") from None
        yield json.dumps(cells, ensure_ascii=False)


def _rows_of(name: str, given: Any) -> Iterable[Any]:
    if isinstance(given, list | tuple) or _is(given, "datasets", "Dataset"):
        return given
    if _is(given, "pandas", "DataFrame"):
        return _rows_of_frame(name, given)
    if _is(given, "ray.data", "Dataset"):
        return _rows_of_ray(given)
    if isinstance(given, Iterator) or type(given).__name__.startswith("IterableDataset"):
        raise UserError(
            f"{name} is a stream ({type(given).__name__}), which may never end or differ each "
            "time. Give its rows as a list, or give its files or hub id with `streaming`."
        )
    raise UserError(
        f"{name} is a {type(given).__name__}. Give a `datasets.Dataset`, a list of dicts, a pandas "
        "DataFrame, a Ray Dataset or a path."
    )


def _rows_of_frame(name: str, frame: Any) -> Iterator[dict[str, Any]]:
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise UserError(f"{name} has two columns named `{twice}`. Keep one.")
    columns = []
    for _, column in frame.items():
        # One missing cell makes pandas turn whole numbers into floats. An answer 4 is not 4.0.
        if column.dtype.kind == "f" and column.hasnans:
            column = column.convert_dtypes(convert_floating=False)
        columns.append(column.array)
    return (dict(zip(frame.columns, cells, strict=True)) for cells in zip(*columns, strict=True))


def _rows_of_ray(dataset: Any) -> Iterator[Any]:
    """In the order of its blocks, or no two readings would be the same data."""
    options = dataset.context.execution_options
    earlier, options.preserve_order = options.preserve_order, True
    try:
        yield from dataset.iter_rows()
    finally:
        options.preserve_order = earlier


def _plain(value: Any, has_images: bool, from_arrow: bool) -> Any:
    """A cell as JSON values, written as the readers of files give them."""
    match value:
        case np.floating():
            return float(str(value))  # a float32's 0.1 stays 0.1
        case None | str() | int() | float():
            return value
        case Mapping():  # Arrow gives each object the keys of all the others, as nulls
            items = ((str(k), _plain(each, has_images, from_arrow)) for k, each in value.items())
            return {key: each for key, each in items if each is not None or not from_arrow}
        case list() | tuple():
            return [_plain(each, has_images, from_arrow) for each in value]
        case np.ndarray() if value.ndim:  # pandas holds Arrow's lists so
            return [_plain(each, has_images, from_arrow=True) for each in value]
        case bytes() | bytearray():
            return {"bytes": _data_uri(value) if has_images else len(value)}
        case os.PathLike():
            return os.fspath(value)
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, date | time | timedelta | Decimal | UUID | np.datetime64):
        return str(value)
    if _is(value, "PIL.Image", "Image"):
        return _data_uri(as_png(value))
    if hasattr(value, "tolist"):  # a tensor, or one of numpy's numbers
        return _plain(value.tolist(), has_images, from_arrow)
    raise BadRow(
        "wrong type", f"it holds a {type(value).__name__}. Give what JSON can hold, or an image"
    )


def _data_uri(content: bytes | bytearray) -> str:
    return f"data:;base64,{base64.b64encode(content).decode()}"
