"""Between SBML and model text."""

import os
import warnings
from pathlib import Path

from proppa_jax.api.model import Model, load, model_file
from proppa_jax.errors import ProppaError, ProppaWarning, notify
from proppa_jax.formats import results, sbml
from proppa_jax.network.checks import leaky_laws

_TEXT = ".proppa"
_TRANSLATED = " (as ProPPA text)"


def convert(
    source: Model | str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    molecules_per_unit: float | None = None,
) -> None:
    """Write a model as SBML Level 3 (`.xml` or `.sbml`), or an SBML file as model text (`.proppa`).

    Args:
        source: A model, or the path of a file that `load` reads.
        molecules_per_unit: As for `load`.
    """
    out = model_file(destination, "convert")
    results.check_destination(out, (_TEXT, *sbml.EXTENSIONS))
    if isinstance(source, Model):
        if molecules_per_unit is not None:
            raise ProppaError("molecules_per_unit applies to an SBML file. Give it to load instead.")
    else:
        source = model_file(source, "convert")
        results.check_not_input(out, [source])
    if out.suffix.lower() == _TEXT:
        text, notices = _as_text(source, molecules_per_unit, out), list[str]()
    else:
        model = source if isinstance(source, Model) else load(source, molecules_per_unit=molecules_per_unit)
        results.check_not_input(out, _sbml_files(model))
        text, notices = _as_sbml(model, out)
    results.atomically(out, lambda temporary: temporary.write_text(text, encoding="utf-8"))
    for notice in notices:
        notify(notice)


def _sbml_files(model: Model) -> list[Path]:
    """Those that it was loaded from or imports. Each gave it an initial state."""
    return [Path(system.place.source.name.removesuffix(_TRANSLATED)) for system in model._description.systems]


def _as_text(source: Model | Path, molecules_per_unit: float | None, out: Path) -> str:
    if isinstance(source, Model) or not sbml.is_sbml(source):
        raise ProppaError(f"Only an SBML file converts to {_TEXT}. To write SBML, end the output in .xml.")
    # Text that would not load is never written. Its notices come with the translation below.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ProppaWarning)
        load(source, molecules_per_unit=molecules_per_unit)
    return sbml.model_text(source, molecules_per_unit, out.parent)


def _as_sbml(model: Model, out: Path) -> tuple[str, list[str]]:
    from proppa_jax.formats.sbml.writer import write

    written, notices = write(model.network, model.settings, out.stem, out.parent), []
    if written.kept:
        notices.append(
            f"SBML cannot hold the model's {', '.join(written.kept)}. {out} keeps them in an annotation "
            "that other programs ignore."
        )
    if written.dropped:
        notices.append(f"{out} lacks {', '.join(written.dropped)}.")
    if not model.network.deterministic:
        notices += [f"{leak} SBML has no such rule." for leak in leaky_laws(model.network)]
    return written.text, notices
