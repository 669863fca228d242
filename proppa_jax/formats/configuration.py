"""The configuration file: one `key = number` a line."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from proppa_jax.errors import notify, suggestion
from proppa_jax.formats.source import Place, Source

_KEYS = {
    "n_samples": ("a whole number, 1 or more", lambda value: value >= 1 and value.is_integer()),
    "eps": ("a number, 0 or more", lambda value: value >= 0),
    "obs_noise": ("a finite variance, 0 or more", lambda value: 0 <= value < math.inf),
    "proposal": ("a positive number", lambda value: 0 < value < math.inf),
}
_ENTRY = re.compile(r"\s*(?P<key>[\w-]+)(?:\s+(?P<parameter>[\w:]+))?\s*=\s*(?P<value>[^\s;].*?)[\s;]*")


@dataclass(frozen=True)
class Configuration:
    options: Mapping[str, float] = field(default_factory=dict)
    # Each step size keeps its place, since only the finished model can say whether its name is known.
    proposals: Mapping[str, tuple[float, Place]] = field(default_factory=dict)


def parse_configuration(source: Source) -> Configuration:
    options: dict[str, float] = {}
    proposals: dict[str, tuple[float, Place]] = {}
    for line in re.finditer(r".+", source.text):
        content = re.split(r"//|#", line[0])[0]
        if not content.strip():
            continue
        entry = _ENTRY.fullmatch(content)
        if entry is None:
            raise Place(source, line.start()).error("Expected 'key = number' or 'proposal NAME = number'.")
        at = {part: Place(source, line.start() + entry.start(part)) for part in entry.groupdict()}
        key, parameter = entry["key"].lower(), entry["parameter"]
        if key not in _KEYS:
            notify(f"{at['key']}: The key '{entry['key']}' is unknown, and ignored. {suggestion(key, _KEYS)}")
            continue
        if (key == "proposal") != (parameter is not None):
            raise at["key"].error(f"Write '{key}{' NAME' if key == 'proposal' else ''} = number'.")
        if key in options or parameter in proposals:
            notify(f"{at['key']}: '{parameter or key}' is set again. The later value is used.")
        value = _value(key, entry["value"], at["value"])
        if parameter is None:
            options[key] = value
        else:
            proposals[parameter] = value, at["parameter"]
    return Configuration(options, proposals)


def _value(key: str, text: str, place: Place) -> float:
    wanted, holds = _KEYS[key]
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not holds(value):
        raise place.error(f"'{key}' must be {wanted}, not '{text}'.")
    return value
