"""One spelling for all that mean the same label or category."""

import re
import unicodedata
from collections.abc import Callable, Iterable

import pandas as pd
from pandas.api.extensions import ExtensionArray

MISSING = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "\\n")
BOOLEANS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
# Only a column that holds nothing else shows that these are booleans.
INITIALS = {"t": "1", "y": "1", "f": "0", "n": "0"}
# Its key is itself in lower case: it has a digit, and a letter or no leading zero.
_PLAIN_ID = r"[1-9][0-9]*|[-_0-9A-Za-z]*([0-9][-_]*[A-Za-z]|[A-Za-z][-_]*[0-9])[-_0-9A-Za-z]*"
_MANY = 1000


def tidy(text: object) -> str:
    """``text`` without stray spaces or enclosing single quotes."""
    return re.sub(r"^'(.+)'$", r"\1", " ".join(unicodedata.normalize("NFKC", str(text)).split()))


def key_of(value: object) -> str:
    """One spelling for all that mean the same label or category.

    Example:
        >>> [key_of(value) for value in (" Fraud ", "1.0", "'1'", True)]
        ['fraud', '1', '1', '1']
    """
    text = tidy(value).casefold()
    whole = re.fullmatch(r"\+?(-?)0*(\d+)(?:[.,]0{1,2})?", text)
    return "".join(whole.groups()) if whole else BOOLEANS.get(text, text)


def missing_keys(codes: Iterable[object]) -> set[str]:
    """The keys that stand for no value, with the user's own ``codes``."""
    return {*MISSING, *map(key_of, codes)}


def values_of(keys: Iterable[str]) -> list[str]:
    """For a column's keys, one spelling for all that a program may write for the same value.

    Example:
        >>> values_of(["3.000000", "2,50", "0.10000000149", "f"]), values_of(["t", "f"])
        (['3', '2.5', '0.1', 'f'], ['1', '0'])
    """
    values = [
        _value_of(key) if "." in key or "," in key or "e+" in key or "e-" in key else key
        for key in keys
    ]
    flags = [INITIALS.get(value, value) for value in values]
    return flags if set(flags) <= {"0", "1"} and len(set(flags)) == len(set(values)) else values


def _value_of(key: str) -> str:
    if not re.fullmatch(r"[+-]?(\d*[.,]\d+(e[+-]?\d+)?|\d+\.?e[+-]\d+)", key):
        return key
    number = float(key.replace(",", "."))
    return str(int(number)) if number.is_integer() else f"{number:.7g}"


def keys_of(key: Callable[[object], str], spellings: ExtensionArray) -> list[str]:
    """Each spelling's key. Millions of plain ids would take seconds one by one."""
    if key is not key_of or len(spellings) < _MANY:
        return list(map(key, spellings.astype(object)))
    text = pd.Series(spellings).astype(str).astype("string[pyarrow]")
    keys = text.str.lower().to_numpy(object, copy=True)
    odd = ~text.str.fullmatch(_PLAIN_ID).to_numpy(bool)
    keys[odd] = list(map(key, spellings[odd].astype(object)))
    return keys.tolist()
