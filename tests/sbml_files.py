"""Small SBML files, built with libSBML so that they share no code with the package's writer."""

import libsbml


def formula(text):
    settings = libsbml.L3ParserSettings()
    settings.setParseModuloL3v2(True)
    node = libsbml.parseL3FormulaWithSettings(text, settings)
    assert node is not None, libsbml.getLastParseL3Error()
    return node


def _set(element, **attributes):
    for name, value in attributes.items():
        if value is not None:
            assert getattr(element, f"set{name[0].upper()}{name[1:]}")(value) == 0, name
    return element


def _species(model, name, spec):
    spec = spec if isinstance(spec, dict) else {"initialAmount": spec}
    defaults = {"compartment": "cell", "boundaryCondition": False, "constant": False}
    defaults["hasOnlySubstanceUnits"] = "initialConcentration" not in spec
    _set(model.createSpecies(), id=name, **{**defaults, **spec})


def _reaction(model, name, equation, law, local=None):
    """`A + 2 B -> C`, with `<->` for a reversible one. A stoichiometry may be an id."""
    level = model.getLevel()
    reaction = _set(model.createReaction(), id=name, reversible="<->" in equation)
    sides = equation.replace("<->", "->").split("->")
    for side, create in zip(sides, (reaction.createReactant, reaction.createProduct), strict=True):
        for *count, species in (term.split() for term in side.split("+") if term.strip()):
            reference, count = _set(create(), species=species), count[0] if count else "1"
            if not count.isidentifier():
                _set(reference, stoichiometry=float(count))
            elif level == 2:
                reference.createStoichiometryMath().setMath(formula(count))
            else:
                _set(reference, id=count, stoichiometry=1)
            _set(reference, constant=not count.isidentifier() if level == 3 else None)
    if law is not None:
        kinetics = _set(reaction.createKineticLaw(), math=formula(law))
        for key, value in (local or {}).items():
            _set(
                kinetics.createLocalParameter() if level == 3 else kinetics.createParameter(),
                id=key,
                value=value,
            )


def _event(model, name, trigger, assignments, options=None):
    options, event = options or {}, _set(model.createEvent(), id=name)
    _set(event.createTrigger(), math=formula(trigger))
    if model.getLevel() == 3:
        _set(event, useValuesFromTriggerTime=options.get("early", True))
        _set(
            event.getTrigger(),
            initialValue=options.get("initial", True),
            persistent=options.get("persistent", True),
        )
    for part, create in (("delay", event.createDelay), ("priority", event.createPriority)):
        if part in options:
            create().setMath(formula(options[part]))
    for variable, value in assignments.items():
        _set(event.createEventAssignment(), variable=variable, math=formula(value))


def write_sbml(
    path,
    species,
    reactions=None,
    parameters=None,
    *,
    size=1,
    unit="item",
    level=3,
    functions=None,
    rules=None,
    rates=None,
    assignments=None,
    events=None,
    edit=None,
):
    """One compartment, `cell`. `edit` may change the model last."""
    document = libsbml.SBMLDocument(level, 2 if level == 3 else 4)
    model = _set(document.createModel(), id="test")
    if unit and level == 3:
        _set(model, substanceUnits=unit, extentUnits=unit)
    elif unit:
        _set(
            _set(model.createUnitDefinition(), id="substance").createUnit(),
            kind=libsbml.UnitKind_forName(unit),
        )
    changing = {
        *(rules or {}),
        *(rates or {}),
        *(key for event in (events or {}).values() for key in event[1]),
    }
    for name, text in (functions or {}).items():
        _set(model.createFunctionDefinition(), id=name, math=formula(text))
    _set(model.createCompartment(), id="cell", size=size, constant="cell" not in changing)
    for name, spec in species.items():
        _species(model, name, spec)
    for name, value in (parameters or {}).items():
        _set(model.createParameter(), id=name, value=value, constant=name not in changing)
    for name, text in (assignments or {}).items():
        _set(model.createInitialAssignment(), symbol=name, math=formula(text))
    for create, formulas in ((model.createAssignmentRule, rules), (model.createRateRule, rates)):
        for name, text in (formulas or {}).items():
            _set(create(), variable=name, math=formula(text))
    for name, spec in (reactions or {}).items():
        _reaction(model, name, *spec)
    for name, spec in (events or {}).items():
        _event(model, name, *spec)
    if edit:
        edit(model)
    assert libsbml.writeSBMLToFile(document, str(path))
    return path
