"""Bio-PEPA's locations, transport and bounds."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from proppa_jax.api.data import observations_of
from proppa_jax.network.printing import expression_text, reaction_text

PLACES = "location cell : size = 2, type = membrane; location nuc in cell : size = 0.5, step-size = 1;\n"
BOTH = "A@cell[6] <*> A@nuc[0]"


def reactions(text):
    network = pj.parse(PLACES + text).network
    return {each.name: (reaction_text(each), expression_text(each.law)) for each in network.reactions}


def test_a_transport_moves_a_species_and_a_role_may_name_its_location():
    assert reactions(f"""
        move = [fMA(3)]; make = [A@nuc / nuc + B];
        A = (move[cell -> nuc], 2) (.) A + make << A @ nuc;  B = make >>;  {BOTH} <*> B@nuc[0]
    """) == {
        "move": ("2 A@cell -> 2 A@nuc", "3 * A@cell ** 2"),
        "make": ("A@nuc -> B@nuc", "B@nuc + A@nuc / nuc"),
    }


def test_a_transport_in_both_directions_is_two_reactions_with_one_law():
    text = f"move = [fMA(3)]; A = move[cell <-> nuc] (.); {BOTH} observable n = count(move);"
    assert reactions(text) == {
        "move[cell->nuc]": ("A@cell -> A@nuc", "3 * A@cell"),
        "move[nuc->cell]": ("A@nuc -> A@cell", "3 * A@nuc"),
    }
    assert len(pj.parse(PLACES + text).network.counted) == 2


def test_a_carrier_may_take_part_in_a_transport():
    text = f"move = [fMA(3)]; A = move[cell -> nuc] (.) A; E = move (+); E@cell[1] <*> {BOTH}"
    assert reactions(text) == {"move": ("A@cell -> A@nuc", "3 * A@cell * E@cell")}


@pytest.mark.parametrize("law", ["fMA(3)", "3 * A"])
@pytest.mark.parametrize("place", ["", "A", "A@cell, nuc"])
@pytest.mark.parametrize(
    "system", [f"{BOTH} <*> B@nuc[0] <*> B@cell[0]", "(A@cell[1] <> A@nuc[1]) <r> (B@nuc[0] <> B@cell[0])"]
)
def test_a_reaction_in_several_locations_runs_in_each_separately(law, place, system):
    assert reactions(f"r = [{law}]; A = r << {place}; B = r >>; {system}") == {
        "r@cell": ("A@cell -> B@cell", "3 * A@cell"),
        "r@nuc": ("A@nuc -> B@nuc", "3 * A@nuc"),
    }


def test_bounds_apply_in_every_location_unless_one_has_its_own():
    model = pj.parse(f"{PLACES} r = [1]; A = r >>; species A@nuc : upper = 2; species A : upper = 9; {BOTH}")
    assert model.network.bounds == {"A@cell": (0, 9), "A@nuc": (0, 2)}
    listed = model.extend("species A@cell,nuc : upper = 7; A@nuc[1] nuc = 3;")
    assert listed.network.bounds == {"A@cell": (0, 7), "A@nuc": (0, 7)}
    assert (listed.network.initial, listed.constants) == ({"A@cell": 6, "A@nuc": 1}, {"cell": 2, "nuc": 3})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A = r <<; A@cel[1]", "Unknown location 'cel'. Did you mean 'cell'"),
        ("A = r << A@nux; A@nuc[1]", "Did you mean 'nuc'"),
        ("A = r << A@nuc; A@cell[1]", "'A@nuc' has no initial count"),
        ("A = r << B@nuc; A@nuc[1]", "Only 'A' itself"),
        ("A = r <<; A@cell[1] <*> A[1]", "with and without a location"),
        (f"A = r <<; observable y = A; {BOTH}", "Write A@cell or A@nuc"),
        (f"A = r <<; B = r >>; {BOTH} <*> B@nuc[0]", "'B' has no part in it in 'cell'"),
        ("A = r[cell -> nuc] (.) A; A@cell[1]", "'A@nuc' has no initial count"),
        (f"A = r[cell -> nuc] << A; {BOTH}", r"takes the role \(.\)"),
        (f"A = r[nuc -> nuc] (.) A; {BOTH}", "ends where it starts"),
        ("A = r[cell -> nuc] (.) A; A@cell[1] <> A@nuc[0]", "do not cooperate"),
        (f"A = r[cell -> nuc] (.) A + r[nuc -> cell] (.) A; {BOTH}", "several transports"),
        (f"A = r[cell <-> nuc] (.) A; E = r <<; {BOTH} <*> E@nuc[1]", "reverse is ambiguous"),
        (f"A = r <<; {BOTH} species A@nux : upper = 1;", "Did you mean 'A@nuc'"),
        (f"A = r <<; {BOTH} species A : upper = 5;", "'A@cell' is 6.*within its bounds"),
        ("A = r <<; A[Uniform(6, 9)] species A : upper = 5;", "never starts within its bounds"),
        ("A = r <<; A[1] location x in y : size = 1;", "Unknown location 'y'"),
        ("A = r <<; A[1] location x in x : size = 1;", "inside itself"),
        ("A = r <<; A[1] location x : size = 0;", "size of 'x' is 0"),
        ("A = r <<; A[1] location x : type = membrane;", "needs a size"),
        ("A = r <<; A[1] location x : size = 1, type = wall;", "'compartment' or 'membrane'"),
        ("A = r <<; A[1] nuc = 2;", "'nuc' is already defined"),
    ],
)
def test_what_locations_leave_unsettled_is_refused(text, expected):
    with pytest.raises(pj.ProppaError, match=f"line 2.*{expected}"):
        pj.parse(f"{PLACES} r = [1]; {text}")


def test_molecules_that_hop_under_a_bound_settle_to_a_truncated_binomial():
    model = pj.parse(
        f"{PLACES} hop = [fMA(1)]; A = hop[cell <-> nuc] (.) A; species A@nuc : upper = 3; {BOTH}"
    )
    n_paths = 20_000
    counts = pj.simulate(model, [10], n_paths=n_paths, seed=1)["counts"]
    assert (counts.sum("species") == 6).all()
    expected = stats.binom.pmf(range(4), 6, 0.5) / stats.binom.cdf(3, 6, 0.5)
    found = np.bincount(counts.sel(species="A@nuc").values.ravel().astype(int)) / n_paths
    assert (np.abs(found - expected) < 4.5 * np.sqrt(expected * (1 - expected) / n_paths)).all()


def test_a_located_species_names_a_data_column():
    model = pj.parse(f"{PLACES} move = [fMA(nuc)]; A = move[cell -> nuc] (.) A; {BOTH}")
    data = pd.DataFrame({"time": [1.0], "A@cell": [4], "A@nuc": [2]})
    [observations] = observations_of(model, data)
    assert observations.columns == ("A@cell", "A@nuc")
