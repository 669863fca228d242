"""What to tell a modeller whose text does not parse."""

import re
from collections.abc import Collection, Sequence
from itertools import takewhile

from lark import Token

from proppa_jax.errors import ProppaError, suggestion
from proppa_jax.formats.source import Place, Source

DIRECTIVES = {
    "observe": "observe(data.csv);",
    "snapshots": "snapshots(cells.csv);",
    "start": "start(stationary);",
    "infer": "infer(abc);",
    "configure": "configure(settings);",
    "import": "import(model.xml);",
    "deterministic": 'deterministic("why its amounts are not counts");',
}
_STATEMENTS = {
    "kineticLawOf": "kineticLawOf decay : k * X;",
    "observable": "observable Total = A + B;",
    "measure": "measure y ~ Gaussian(X, 1);",
    "at": "at 5 : X = 0, k = 2;",
    "when": "when X > 30 : X = 0;",
    "input": "input u = linear(table.csv);",
    "species": "species A : upper = 100, lower = 0;",
    "location": "location cyto in cell : size = 1;",
    **DIRECTIVES,
}
_UNSUPPORTED = {
    "property": "A temporal property ('property')",
    "compartment": "The earliest Bio-PEPA dialect ('compartment', now 'location')",
}
# The terminals that open a statement whose form is worth showing with any slip in it.
_OPENERS = ("AT", "WHEN", "_INPUT", "_SPECIES", "_LOCATION")
_BEFORE_OPERANDS = ("EQUAL", "COLON", "PLUS", "MINUS", "STAR", "SLASH", "POWER")
MISPLACED_CONDITION = "A condition stands only after 'when' and first in if(a > b, 1, 0)."
TABLE_OUTSIDE_INPUT = f"A table belongs in an input, as in '{_STATEMENTS['input']}'"
_TERMINALS = {
    "SEMICOLON": "';'",
    "RPAR": "')'",
    "RSQB": "']'",
    "COMMA": "','",
    "COLON": "':'",
    "EQUAL": "'='",
    "TILDE": "'~'",
    "MORETHAN": "'>'",
    "_ARROW": "'->'",
    "NUMBER": "a number",
    "NAME": "a name",
    "TABLE": "linear(...) or step(...)",
    "MOVE": "'->' or '<->'",
    "LSQB": "'['",
    "PLUS": "'+'",
    "STAR": "an operator",
    "ROLE": "a role such as '<<'",
    "_ALL_SHARED": "'<*>'",
}
# Patterns for the text at which parsing stopped.
_HINTS = {
    r"%": "Comments start with '//'. Bio-PEPA Workbench files, with '%' comments, are another dialect.",
    r"#": "Comments start with '//'.",
    r"@": "A located species has the form 'A@place'.",
    r"/\*": "This comment is never closed. End it with '*/'.",
    r"<-+>|<=+>|⇌": "Write a reversible reaction as two, each with its own law.",
    r"~": "A prior is written 'k = Uniform(0, 1);', and noise 'measure y ~ Gaussian(X, 1);'.",
}


def unknown_statement(place: Place, keyword: str) -> ProppaError:
    if keyword in _UNSUPPORTED:
        return place.error(f"{_UNSUPPORTED[keyword]} is not supported yet.")
    if keyword in _STATEMENTS:
        return place.error(f"This statement is malformed. It has the form '{_STATEMENTS[keyword]}'")
    return place.error(
        f"Unknown statement '{keyword}'. {suggestion(keyword, _STATEMENTS)} "
        f"A definition has the form '{keyword} = 1;', and an initial count '{keyword}[1]'."
    )


def syntax_error(
    source: Source, offset: int | None, read: Sequence[Token], accepted: Collection[str]
) -> ProppaError:
    """Parsing took the tokens in `read`, then stopped at `offset`, or with None at the end of the text."""
    end = _after(source, read[-1]) if read else Place(source)
    place = end if offset is None else Place(source, offset)
    before, rest = place.around()
    if offset is None:
        rest = ""
    elif before.endswith("/") and rest.startswith("*"):
        return Place(source, offset - 1).error(_HINTS[r"/\*"])
    for pattern, hint in _HINTS.items():
        if re.match(pattern, rest):
            return place.error(hint)
    if unfinished := _lacks_semicolon(place, read, accepted, at_end=offset is None):
        return _after(source, unfinished).error("A ';' is missing at the end of this statement.")
    if (opening := re.match(r"\s*(\w+)\s*\(", before + rest)) and opening[1] in _UNSUPPORTED | DIRECTIVES:
        return unknown_statement(place, opening[1])
    word = re.match(r"[\w.]+|<\*>|<<|>>|->|.", rest)
    found = f"Unexpected '{word[0]}'" if word else "The text ends too soon"
    return place.error(f"{found}. {_way_forward(before, rest, read, accepted)}{_form(read)}")


def _form(read: Sequence[Token]) -> str:
    statement = takewhile(lambda token: token.type != "SEMICOLON", reversed(read))
    keyword = next((token.value for token in statement if token.type in _OPENERS), None)
    return f" This statement has the form '{_STATEMENTS[keyword]}'" if keyword else ""


def _after(source: Source, token: Token) -> Place:
    return Place(source, token.end_pos or 0)


def _lacks_semicolon(
    place: Place, read: Sequence[Token], accepted: Collection[str], *, at_end: bool
) -> Token | None:
    """The last token of a statement that runs on into the next."""
    before, rest = place.around()
    # The name that opens the next statement passes for the one that may follow a role.
    if (
        len(read) > 1
        and read[-2].type == "ROLE"
        and read[-1].type == "NAME"
        and read[-2].line != read[-1].line
    ):
        return read[-2]
    opens_statement = re.match(rf"\w+\s*[=\[]|({'|'.join(_STATEMENTS)})\b", rest)
    complete = "SEMICOLON" in accepted and "$END" not in accepted
    return read[-1] if complete and (at_end or opens_statement or not before.strip()) else None


def _is_in_expression(read: Sequence[Token]) -> bool:
    return len(read) > 1 and read[-1].type in ("NAME", "NUMBER") and read[-2].type in _BEFORE_OPERANDS


def _way_forward(before: str, rest: str, read: Sequence[Token], accepted: Collection[str]) -> str:
    # The parser may have closed an expression before it stopped, and so accept no operator any more.
    if "STAR" in accepted or (_is_in_expression(read) and "EQUAL" not in accepted):
        if (left := re.search(r"[\w:]+$", before)) and (right := re.match(r":[\w:]+", rest)):
            return f"A colon joins a name only if it is defined, and '{left[0]}{right[0]}' is not."
        if re.match(r"(and|or|not)\b", rest):
            return "Conditions are joined by '&' and '|', and denied by '!'."
        if re.match(r"[\w.@:]+\s*=(?!=)", rest) and "COLON" in accepted:
            return "A ':' is missing before the assignments."
        if re.match(r"[\w(]", rest):
            return "An operator is missing: a product is written 2 * X."
        if re.match(r"[<>]=?(?![<>*])|[=!]=", rest):
            return MISPLACED_CONDITION
        if rest.startswith("=") and "COMPARE" in accepted:
            return "A comparison is written '==', '>=' or '<='."
    if rest.startswith(":") and re.search(r"\b(linear|step)\s*\([^()]*$", before):
        return TABLE_OUTSIDE_INPUT
    if "EQUAL" in accepted and rest.startswith(":"):
        return f"A law has the form '{_STATEMENTS['kineticLawOf']}'"
    if "$END" in accepted and (not read or read[-1].type == "SEMICOLON"):
        return "Expected a statement, such as 'k = 1;'."
    if "NUMBER" in accepted:
        return "Expected a number, a name or '('."
    expected = [text for terminal, text in _TERMINALS.items() if terminal in accepted] or ["'('"]
    return f"Expected {' or '.join(expected)}."
