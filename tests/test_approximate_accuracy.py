"""The approximate simulators against the exact process, on models that each defeat a simpler scheme."""

import numpy as np
import pytest
from scipy import linalg

import proppa_jax as pj
from tests.reference import Z


def model_of(initial, *reactions):
    return pj.Model(reactions={f"r{place}": each for place, each in enumerate(reactions)}, initial=initial)


def epidemic(n_infected):
    initial = {"S": 10**6 - n_infected, "I": n_infected, "R": 0}
    return model_of(initial, ("S + I -> 2 I", "1e-7 * S * I"), ("I -> R", "0.01 * I"))


# Each has its output times, its number of paths, and the most steps that `hybrid` takes for an exact event.
MODELS = {
    "epidemic": (epidemic(1000), [30, 70, 250], 500, 0.001),
    "dimers": (
        model_of({"P": 10_000, "Q": 0}, ("2 P -> Q", "1e-5 * P * (P - 1)"), ("Q -> 2 P", "0.04 * Q")),
        [2, 50],
        4000,
        0.5,
    ),
    "bursts": (
        model_of(
            {"G": 0, "M": 0, "P": 0},
            (" -> G", "0.2 * (1 - G)"),
            ("G -> ", "0.5 * G"),
            ("G -> G + M", "50 * G"),
            ("M -> ", "M"),
            ("M -> M + P", "40 * M"),
            ("P -> ", "0.2 * P"),
        ),
        [5, 15],
        10_000,
        0.5,
    ),
    # Five enzymes cycle fast, and their number has to stay whole.
    "enzymes": (
        model_of(
            {"E": 5, "S": 2000, "C": 0, "P": 0},
            ("E + S -> C", "0.1 * E * S"),
            ("C -> E + S", "50 * C"),
            ("C -> E + P", "20 * C"),
        ),
        [10, 25],
        4000,
        1.1,
    ),
    # About one I is present, for 50 microseconds. P reads its mean, and Q the mean of its pairs.
    "intermediate": (
        model_of(
            {"A": 40_000, "I": 0, "B": 100, "P": 0, "Q": 0},
            ("A -> I", "0.5 * A"),
            ("I -> B", "20000 * I"),
            ("I -> I + P", "5 * I"),
            ("2 I -> Q", "10 * I * (I - 1)"),
        ),
        [1, 3],
        4000,
        0.3,
    ),
    # Fast M makes fast P in bursts, so their means alone give too little Q.
    "cascade": (
        model_of(
            {"M": 4, "P": 40, "Q": 0},
            (" -> M", "4000"),
            ("M -> ", "1000 * M"),
            ("M -> M + P", "3000 * M"),
            ("P -> ", "300 * P"),
            ("P -> P + Q", "0.1 * P * (P - 1)"),
        ),
        [5],
        500,
        1.1,
    ),
    # A gently damped cycle, which long implicit steps would silence.
    "cycle": (
        model_of(
            {"X": 200, "Y": 240},
            (" -> X", "40"),
            ("X -> 2 X", "X"),
            ("X + Y -> 2 Y", "0.005 * X * Y"),
            ("Y -> ", "Y"),
        ),
        [150],
        1500,
        0.5,
    ),
}


def moments(samples):
    """The means and sds over paths, each with its standard error."""
    mean, variance = samples.mean(axis=0), samples.var(axis=0)
    spread = ((samples - mean) ** 2).std(axis=0) / 2 / np.sqrt(np.maximum(variance, 1e-300))
    return [(mean, np.sqrt(variance / len(samples))), (np.sqrt(variance), spread / np.sqrt(len(samples)))]


def assert_agrees(samples, exact):
    """Means within 2% and sds within 3%, beyond what the samples cannot tell."""
    for (found, error), (expected, own), share in zip(
        moments(samples), moments(exact), (0.02, 0.03), strict=True
    ):
        assert (np.abs(found - expected) <= share * expected + Z * np.hypot(error, own)).all()


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_means_and_sds_are_those_of_the_exact_process(name):
    model, times, n_paths, effort = MODELS[name]
    exact = pj.simulate(model, times, n_paths=n_paths, seed=1)
    laws = linalg.null_space(np.diff(exact["counts"].values[:, -1], axis=0)[:200])
    for method in ("tau-leap", "hybrid"):
        paths = pj.simulate(model, times, n_paths=n_paths, method=method, seed=2)
        counts = paths["counts"].values
        assert_agrees(counts, exact["counts"].values)
        assert (counts == np.abs(np.round(counts))).all()
        np.testing.assert_allclose((counts - exact["counts"].values) @ laws, 0, atol=1e-4)
    assert paths["n_events"].mean() < effort * exact["n_events"].mean()


@pytest.mark.long
def test_hybrid_strides_over_a_stiff_pair_and_still_has_its_variance():
    model = model_of(
        {"A": 10**5, "B": 0, "C": 0}, ("A -> B", "2e6 * A"), ("B -> A", "1e6 * B"), ("B -> C", "B")
    )
    paths = pj.simulate(model, [1, 4], n_paths=4000, method="hybrid", seed=1)
    rates = np.array([[-2e6, 2e6, 0], [1e6, -1e6 - 1, 1], [0, 0, 0]])
    rng = np.random.default_rng(0)
    for place, time in enumerate([1, 4]):
        shares = linalg.expm(rates * time)[0]
        assert_agrees(paths["counts"].values[:, place], rng.multinomial(10**5, shares / shares.sum(), 10**5))
    assert paths["n_events"].mean() < 5000  # of 2e11 events


@pytest.mark.long
def test_hybrid_follows_heat_shock(shared):
    model = pj.load(shared / "data" / "biomodels" / "BIOMD0000000091.xml")
    exact, paths = (pj.simulate(model, [4], n_paths=400, method=each, seed=1) for each in ("ssa", "hybrid"))
    plenty = ["Hsp90", "MCom", "NatP", "ROS", "ATP", "X"]
    assert_agrees(*(each["counts"].sel(species=plenty).values for each in (paths, exact)))
    paths = pj.simulate(model, [2000], n_paths=400, method="hybrid", seed=1)
    factor = paths["counts"].sel(species=["HCom", "HSF1", "DiH", "TriH", "HSETriH"]).values @ [1, 1, 2, 3, 3]
    assert (factor == 6000).all()
    assert paths["counts"].min() == 0
    assert paths["n_events"].mean() < 10**5  # of 1e8 events


@pytest.mark.parametrize(
    "simulator", ["tau-leap", *(pytest.param(each, marks=pytest.mark.long) for each in ("cle", "hybrid"))]
)
def test_abc_fits_by_an_approximate_simulator_and_records_it(simulator, tmp_path):
    model = pj.parse("k = Uniform(0.5, 2); kineticLawOf decay : k * X; X = decay <<; X[1000000]")
    (tmp_path / "data.csv").write_text(f"time,X\n1,{round(1e6 / np.e)}\n")
    options = {"n_samples": 300, "eps": 3000, "simulator": simulator, "tolerance": 0.05, "seed": 1}
    fit = pj.infer(model, tmp_path / "data.csv", method="abc-rejection", **options)
    assert (fit.attrs["simulator"], fit.attrs["tolerance"]) == (simulator, 0.05)
    # Accepted rates are near uniform on 1 +- eps / 367,879.
    draws = fit.posterior["k"].values
    assert abs(draws.mean() - 1) < 0.002
    assert draws.std() == pytest.approx(3000 * np.e / 1e6 / np.sqrt(3), rel=0.15)
    with pytest.raises(pj.ProppaError, match="simulator"):
        pj.infer(model, tmp_path / "data.csv", method="abc", simulator="ode")
