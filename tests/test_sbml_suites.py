"""Published SBML: the stochastic and the semantic test suites, BioModels, and a fit on one of those."""

import libsbml
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import proppa_jax as pj
from tests.conftest import SHARED
from tests.reference import Z, assert_follows
from tests.test_sbml import drift
from tests.test_sbml_convert import assert_same_dynamics, assert_valid

pytestmark = pytest.mark.filterwarnings("ignore:.*states no unit of substance")

N_PATHS = 10_000


def cases(suite, quick):
    names = sorted(folder.name for folder in (SHARED / "data" / suite).glob("0*")) or quick
    return [name if name in quick else pytest.param(name, marks=pytest.mark.long) for name in names]


def read_case(shared, suite, case):
    stem = shared / "data" / suite / case / case
    lines = (line.partition(":") for line in stem.with_name(f"{case}-settings.txt").read_text().splitlines())
    settings = {key: value.replace(",", " ").split() for key, _, value in lines}
    [start], [duration], [steps] = settings["start"], settings["duration"], settings["steps"]
    times = float(start) + np.linspace(0, float(duration), int(steps) + 1)
    expected = pd.read_csv(f"{stem}-results.csv").rename(columns=str.strip)
    return f"{stem}-sbml-l3v2.xml", settings, times, expected


@pytest.mark.parametrize("case", cases("dsmts", ["00011", "00019", "00029", "00033"]))
def test_stochastic_case(shared, case):
    path, settings, times, expected = read_case(shared, "dsmts", case)
    model = pj.load(path)

    def n_misses(seed):
        counts, missed = pj.simulate(model, times, n_paths=N_PATHS, seed=seed)["counts"], 0
        for name in settings["variables"]:
            mean, sd = expected[f"{name}-mean"].values, expected[f"{name}-sd"].values
            paths = counts.sel(species=name).values
            assert (paths[:, sd == 0] == mean[sd == 0]).all()
            scores = (paths[:, sd > 0] - mean[sd > 0]) / sd[sd > 0]
            # Y takes the variance of a squared score to be 2, as for normal counts. In case 3 most paths
            # die out and it is about 100, so that exact paths miss. There, Y uses the sample's own.
            spread = (scores**2).var(axis=0) if case == "00003" else 2
            z = np.sqrt(N_PATHS) * scores.mean(axis=0)
            y = np.sqrt(N_PATHS / spread) * ((scores**2).mean(axis=0) - 1)
            missed += np.sum(~(np.abs(z) < 3)) + np.sum(~(np.abs(y) < 5))
        return missed

    # The suite allows one miss, and asks for a rerun to see whether more persist.
    assert n_misses(seed=1) <= 1 or n_misses(seed=2) <= 1


@pytest.mark.long
def test_case_3_has_the_law_of_a_birth_and_death_process(shared):
    """Each of its 100 founders has died out by t = 30, or has a geometric number of descendants."""
    model, growth = pj.load(read_case(shared, "dsmts", "00003")[0]), np.exp((1 - 1.1) * 30)
    share = (1 - growth) / (1.1 - growth)
    founder = np.append(1.1 * share, (1 - 1.1 * share) * stats.geom(1 - share).pmf(np.arange(1, 1024)))
    law = np.fft.irfft(np.fft.rfft(founder) ** 100)
    counts = pj.simulate(model, [30], n_paths=N_PATHS, seed=1)["counts"].values[:, 0]
    assert_follows(counts, {(count,): probability for count, probability in enumerate(law)})


@pytest.mark.parametrize("case", cases("sbml-semantic", ["00788", "01725"]))
def test_semantic_case(shared, case):
    path, settings, times, expected = read_case(shared, "sbml-semantic", case)
    document, model = libsbml.readSBMLFromFile(path), pj.load(path)
    sizes = {
        name: document.getModel().getSpecies(name).getCompartment() for name in settings["concentration"]
    }
    columns = (f"observable out_{name} = {name} / {sizes.get(name, 1)};" for name in settings["variables"])
    observed = pj.simulate(model.extend(" ".join(columns)), times, method="ode")["observed"][0]
    [absolute], [relative] = settings["absolute"], settings["relative"]
    for name in settings["variables"]:
        np.testing.assert_allclose(
            observed.sel(column=f"out_{name}"), expected[name], rtol=float(relative), atol=float(absolute)
        )


@pytest.mark.parametrize("number", [10, 12, 26, 35, 91, 105, 188, 189, 462])
def test_a_biomodel_loads_and_survives_a_round_trip(shared, tmp_path, number):
    folder, name = shared / "data" / "biomodels", f"BIOMD{number:010}"
    sizes, network = (
        pd.read_csv(folder / "index.csv", index_col="id").loc[name],
        pj.load(folder / f"{name}.xml").network,
    )
    assert [
        len(network.amounts),
        len(network.reactions),
        len(network.events),
        len(network.definitions),
    ] == list(sizes[["species", "reactions", "events", "assignment_rules"]])
    assert (network.deterministic is not None) == (number in (10, 26))
    pj.convert(folder / f"{name}.xml", tmp_path / "text.proppa")
    pj.convert(tmp_path / "text.proppa", tmp_path / "again.xml")
    assert_valid(tmp_path / "again.xml")
    for file in ("text.proppa", "again.xml"):
        assert_same_dynamics(network, pj.load(tmp_path / file).network)


def test_a_molar_model_in_molecules_has_the_same_rate_equations(shared, tmp_path):
    path = shared / "data" / "biomodels" / "BIOMD0000000026.xml"
    pj.convert(path, tmp_path / "again.xml")
    counted = pj.load(path, molecules_per_unit=600)
    assert len(counted.network.reactions) == 10 + 6
    assert_same_dynamics(counted.network, pj.load(tmp_path / "again.xml", molecules_per_unit=600).network)
    molar = pj.load(path)
    amounts = dict(zip(molar.species, np.random.default_rng(0).uniform(0, 50, 11), strict=True))
    molecules = {name: 600 * amount for name, amount in amounts.items()}
    np.testing.assert_allclose(drift(counted, **molecules) / 600, drift(molar, **amounts), rtol=1e-12)


@pytest.mark.long
def test_an_imported_model_fits_three_doses_at_once(shared, tmp_path):
    (tmp_path / "fit.proppa").write_text(f"""
        import("{shared / "data" / "biomodels" / "BIOMD0000000010.xml"}");
        J0.V1 = LogNormal(1, 1); J8.V9 = LogNormal(-1, 1); dose = 90;
        measure y ~ Gaussian(MAPK_PP, 5);
        MKKK[dose]
    """)
    model, truth = pj.load(tmp_path / "fit.proppa"), {"J0.V1": 2.5, "J8.V9": 0.5}
    doses, times = np.array([5.0, 20.0, 90.0]), np.linspace(60, 600, 10)
    paths = pj.simulate(model, times, params={**truth, "dose": doses}, method="ode", seed=1)
    readings = paths["observed"].sel(column="y").values
    data = pd.concat(
        pd.DataFrame({"series": f"well {index}", "dose": dose, "time": times, "y": readings[index]})
        for index, dose in enumerate(doses)
    )
    fit = pj.infer(model, data, method="ode", n_samples=400, seed=1)
    for name, value in truth.items():
        draws = np.log(fit.posterior[name].values)
        assert abs(draws.mean() - np.log(value)) < Z * draws.std()
        assert draws.std() < 0.3
