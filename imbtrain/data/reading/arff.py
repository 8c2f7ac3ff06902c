"""Read Weka's ARFF files, and KEEL's, which are nearly the same."""

import re
from io import StringIO
from pathlib import Path

import pandas as pd

from imbtrain.data.options import FileOptions
from imbtrain.data.reading.grids import opened
from imbtrain.data.table import Table, check_names

_ATTRIBUTE = r"""(?im)^\s*@attribute\s+('[^']+'|"[^"]+"|[^\s{]+)\s*(\{?)"""


def is_arff(file: Path, options: FileOptions) -> bool:
    if {".arff", ".dat"}.isdisjoint(map(str.lower, file.suffixes)):
        return False
    with opened(file, "rt", options.encoding) as lines:
        first = next((line for line in lines if line.strip()[:1] not in ("", "%")), "")
    return first.strip().lower().startswith("@relation")


def read_arff(file: Path, options: FileOptions) -> Table:
    """SciPy's reader takes neither text columns nor KEEL's header, and the rows are plain CSV."""
    with opened(file, "rt", options.encoding) as text:
        header, *data = re.split(r"(?im)^\s*@data\s*$", text.read(), maxsplit=1)
    rows = re.sub(r"(?m)^\s*%.*\n?", "", "".join(data)).strip()
    if not rows or rows.startswith("{"):
        raise ValueError(f"{file} has no rows after @data, or sparse ones. Save it as dense ARFF.")
    attributes = re.findall(_ATTRIBUTE, header)
    names = [name.strip("'\"") for name, _ in attributes]
    check_names(file, names)
    frame = pd.read_csv(
        StringIO(rows),
        header=None,
        dtype="string[pyarrow]",
        na_filter=False,
        skipinitialspace=True,
        quotechar='"' if re.search(r'(?m)(^|,) *"', rows) else "'",
        escapechar="\\",
    )
    if frame.shape[1] != len(names) or (frame.iloc[:, -1] == "").any():
        raise ValueError(
            f"{file} has {len(names)} attributes, but rows of other lengths. Correct it."
        )
    nominal = {
        name: "category" for name, (_, brace) in zip(names, attributes, strict=True) if brace
    }
    frame = frame.set_axis(names, axis=1).astype(nominal)
    return Table(str(file), frame, options, is_text=True).numbered_from(1)
