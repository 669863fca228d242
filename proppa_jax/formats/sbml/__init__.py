"""SBML. A file is read by translating it into model text, and written from a network."""

from pathlib import Path

from proppa_jax.errors import ProppaError

EXTENSIONS = (".xml", ".sbml")


def is_sbml(path: Path) -> bool:
    """By its extension, or else because it starts as XML does."""
    if path.suffix.lower() in EXTENSIONS:
        return True
    try:
        if not path.is_file():  # a pipe can be read only once
            return False
        with path.open("rb") as file:
            return file.read(1024).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")
    except (OSError, ValueError):
        return False


def model_text(path: Path, molecules_per_unit: float | None = None, folder: Path | None = None) -> str:
    """The model in an SBML file, as ProPPA text whose paths start in `folder`, by default the file's own."""
    # libSBML is slow to import, and most models do without it.
    from proppa_jax.formats.sbml.document import open_document
    from proppa_jax.formats.sbml.reader import translate

    document = open_document(path)
    try:
        return translate(document, molecules_per_unit, folder or path.parent)
    except ProppaError as error:
        raise ProppaError(f"{path}: {error}") from None
    except RecursionError:
        raise ProppaError(f"{path}: Its formulas nest too deeply. Give parts of them rules.") from None
