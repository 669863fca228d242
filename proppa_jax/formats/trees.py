"""Trees of arrays and plain values as bytes: a line of JSON, then the arrays. Reading runs no code.

A tree holds None, booleans, numbers, strings, arrays, lists, tuples, dicts with string keys, and the
dataclasses and named tuples that are `storable`. Each comes back as it went in, but on the host.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np

Record = TypeVar("Record", bound=type)

_RECORDS: dict[str, type] = {}


def storable(record: Record) -> Record:
    """Stored checkpoints hold the names of the class and of its fields. A new field needs a default."""
    if _RECORDS.setdefault(record.__name__, record).__module__ != record.__module__:
        raise TypeError(f"Two storable classes are named {record.__name__}.")
    return record


def to_bytes(tree: Any) -> bytes:
    blocks = bytearray()

    def entry(node: Any) -> Any:
        if node is None or type(node) in (bool, int, float, str):
            return node
        if _RECORDS.get(type(node).__name__) is type(node):
            names = _field_names(node)
            return ["record", type(node).__name__, {name: entry(getattr(node, name)) for name in names}]
        if isinstance(node, Mapping) and all(isinstance(key, str) for key in node):
            return ["dict", {key: entry(value) for key, value in node.items()}]
        if type(node) in (list, tuple):
            return [type(node).__name__, *map(entry, node)]
        if not hasattr(node, "dtype") or (array := np.asarray(node)).dtype.kind not in "biufcSU":
            raise TypeError(f"A checkpoint cannot hold this {type(node).__name__}.")
        start = len(blocks)
        blocks.extend(array.tobytes())
        return ["scalar" if isinstance(node, np.generic) else "array", array.dtype.str, array.shape, start]

    return json.dumps(entry(tree), separators=(",", ":")).encode() + b"\n" + blocks


def from_bytes(content: bytes) -> Any:
    index, _, blocks = content.partition(b"\n")

    def node(entry: Any) -> Any:
        match entry:
            case ["record", name, members]:
                return _RECORDS[name](**{field: node(value) for field, value in members.items()})
            case ["dict", items]:
                return {key: node(value) for key, value in items.items()}
            case ["list" | "tuple" as kind, *items]:
                return (list if kind == "list" else tuple)(map(node, items))
            case ["array" | "scalar" as kind, dtype, shape, start]:
                array = np.frombuffer(blocks, dtype, math.prod(shape), start).reshape(shape).copy()
                return array if kind == "array" else array[()]
        return entry

    return node(json.loads(index))


def _field_names(record: Any) -> list[str]:
    return list(record._fields) if hasattr(record, "_fields") else [field.name for field in fields(record)]
