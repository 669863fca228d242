"""Opening an SBML file, and refusing one that is invalid or that needs what the reader lacks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from xml.etree import ElementTree

import libsbml

from proppa_jax.errors import ProppaError
from proppa_jax.formats.source import read_source

# libSBML recurses in C++ over nested elements, and over the arguments of one operator.
_DEEPEST, _MOST_ARGUMENTS = 300, 5_000
# Faults that cannot change what a model means: in metaids, annotations, units, ontology terms and notes,
# an empty list, and a law that reads a species without listing it as a modifier.
_HARMLESS = {*range(10307, 10310), *range(10400, 10600), *range(10700, 10900), 20203, 21103, 21121}
_STAND_INS = ("{http://sbml.org/annotations/distribution}", "{http://sbml.org/annotations/symbols}")


@dataclass(frozen=True)
class Document:
    path: Path
    root: ElementTree.Element
    sbml: Any  # it owns the memory of `model`
    model: Any


class _WithoutDoctype(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> NoReturn:
        raise ProppaError("It has a DOCTYPE, whose entities could read other files. Remove that declaration.")


def open_document(path: Path) -> Document:
    text = read_source(path, "SBML file").text
    try:
        root = _root(text)
        _refuse_stand_ins(root)
        # libSBML wants a declaration that says UTF-8, and adds one on a line of its own where there is none.
        sbml = libsbml.readSBMLFromString(text.partition("?>")[2] if text.startswith("<?xml ") else text)
        _check(sbml)
    except ProppaError as error:
        raise ProppaError(f"{path}: {error}") from None
    return Document(path, root, sbml, sbml.getModel())


def _root(text: str) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(text, ElementTree.XMLParser(target=_WithoutDoctype()))
    except ElementTree.ParseError as error:
        raise ProppaError(f"This is not valid XML: {error}. Export the model again.") from None
    if (tag := root.tag.rpartition("}")[2]) != "sbml":
        raise ProppaError(f"This is not SBML: its outermost element is <{tag}>.")
    if root.get("level") == "1":
        raise ProppaError("SBML Level 1 is not supported. Convert the file to Level 2 or 3.")
    for attribute, value in root.items():
        if attribute.endswith("}required") and value.strip() in ("true", "1"):
            package = attribute.rsplit("/", 2)[-2:][0]
            raise ProppaError(
                f"The SBML package '{package}' is not supported, and the file requires it. "
                + ("Flatten the model first." if package == "comp" else "Export it as core SBML.")
            )
    layer = [root]
    for _ in range(_DEEPEST):
        if any(len(element) > _MOST_ARGUMENTS and element.tag.endswith("apply") for element in layer):
            raise ProppaError(f"A MathML operator has over {_MOST_ARGUMENTS} arguments. Group them.")
        layer = [child for element in layer for child in element]
    if layer:
        raise ProppaError(f"Its elements nest over {_DEEPEST} levels deep. Give parts of its formulas rules.")
    return root


def _refuse_stand_ins(root: ElementTree.Element) -> None:
    """Tools write a random draw, or a rate of change, as a function whose annotation says what it is."""
    called = {(name.text or "").strip() for name in root.findall(".//{*}ci")}
    for function in root.findall(".//{*}functionDefinition"):
        for meaning in function.findall("{*}annotation/*") if function.get("id") in called else ():
            if meaning.tag.startswith(_STAND_INS):
                raise ProppaError(
                    f"The function '{function.get('id')}' stands for {meaning.get('definition')}, which is "
                    "not supported. Use a parameter in its place; import(...) can give that a prior."
                )


def _check(sbml: Any) -> None:
    def refuse_faults() -> None:
        for fault in map(sbml.getError, range(sbml.getNumErrors())):
            if (fault.isError() or fault.isFatal()) and fault.getErrorId() not in _HARMLESS:
                raise ProppaError(
                    f"Line {max(fault.getLine() - 1, 1)} is not valid SBML "
                    f"(rule {fault.getErrorId()}): {' '.join(fault.getMessage().split())}"
                )

    refuse_faults()
    if sbml.getModel() is None:
        raise ProppaError("The file holds no model.")
    for refusal in _unsupported(sbml.getModel()):
        raise ProppaError(refusal)
    for category in ("UNITS_CONSISTENCY", "MODELING_PRACTICE", "SBO_CONSISTENCY", "OVERDETERMINED_MODEL"):
        sbml.setConsistencyChecks(getattr(libsbml, f"LIBSBML_CAT_{category}"), False)
    sbml.checkConsistency()
    refuse_faults()


def _unsupported(model: Any) -> Iterator[str]:
    for rule in model.getListOfRules():
        if rule.isAlgebraic() and rule.isSetMath():
            yield (
                f"The algebraic rule 0 = {libsbml.formulaToL3String(rule.getMath())} is not supported. "
                "Solve it for one variable, as an assignment rule."
            )
    for reaction in model.getListOfReactions():
        if reaction.isSetFast() and reaction.getFast():
            yield f"The reaction '{reaction.getId()}' is fast, which is not supported. Give it a finite rate."
        if not (reaction.isSetKineticLaw() and reaction.getKineticLaw().isSetMath()):
            yield f"The reaction '{reaction.getId()}' has no kinetic law. Give it one."
        law = reaction.getKineticLaw()
        if {law.getTimeUnits(), law.getSubstanceUnits()} - {"", "time", "substance"}:
            yield (
                f"The kinetic law of '{reaction.getId()}' has timeUnits or substanceUnits of its own, "
                "which are not supported. Write it in the model's units."
            )
    for species in model.getListOfSpecies():
        compartment = model.getCompartment(species.getCompartment())
        if species.getSpatialSizeUnits() not in ("", compartment and (compartment.getUnits() or "volume")):
            yield (
                f"The species '{species.getId()}' has spatialSizeUnits of its own, which are not supported. "
                "Use those of its compartment."
            )
    for event in model.getListOfEvents():
        if event.isSetDelay() and event.getTimeUnits() not in ("", "time"):
            yield f"The event '{event.getId()}' has its own timeUnits, which are not supported. Remove them."
