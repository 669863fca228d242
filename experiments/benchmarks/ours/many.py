"""A whole call of `infer_many` with its default settings, on simulated data."""

from typing import Any

import jax
import numpy as np
import pandas as pd
from harness import timed

import proppa_jax as pj

EXPRESSION = """
k = LogNormal(4, 0.7);  d = LogNormal(0, 0.5);  r = LogNormal(1, 0.5);
kineticLawOf transcribe : k;     kineticLawOf decay : d * M;
kineticLawOf translate : r * M;  kineticLawOf dilute : 0.5 * P;
M = transcribe >> + decay <<;    P = translate >> + dilute <<;
M[0] <*> P[0]
measure rna ~ Gaussian(M, 3);    measure protein ~ Gaussian(P, 10);
"""
ON_OFF = """
on = LogNormal(0, 1);  off = LogNormal(0.5, 1);  k = LogNormal(3, 1);
kineticLawOf activate : on * (1 - G);  kineticLawOf silence : off * G;
kineticLawOf transcribe : k * G;       kineticLawOf decay : M;
G = activate >> + silence <<;          M = transcribe >> + decay <<;
G[0] <*> M[0]
start(stationary);
"""


def series(n_fits: int) -> tuple[pj.Model, Any, str]:
    """From 10 to 30 rows each, with parameters from the prior."""
    model, times = pj.parse(EXPRESSION), np.arange(1, 31) / 3
    observed = pj.simulate(model, times, n_paths=n_fits, seed=1)["observed"].sel(column=["rna", "protein"])
    table = observed.to_series().unstack("column").reset_index().rename(columns={"path": "gene"})
    lengths = np.random.default_rng(1).integers(10, 31, n_fits)
    return model, table[table["time"] <= times[lengths[table["gene"]] - 1]], "lna"


def snapshots(n_fits: int) -> tuple[pj.Model, Any, str]:
    """From 100 to 2,000 cells each, drawn from the beta-Poisson law."""
    rng, tables = np.random.default_rng(1), []
    for gene in range(n_fits):
        on, off, k = rng.lognormal([0, 0.5, 2.7], 0.7)
        counts = rng.poisson(k * rng.beta(on, off, rng.integers(100, 2001)))
        tables.append(pd.DataFrame({"gene": gene, "M": counts}))
    return pj.parse(ON_OFF), pj.read_data(pd.concat(tables), snapshots=True), "exact"


def measure(job: str, n_fits: int) -> dict[str, Any]:
    (model, data, method), infer_many = {"lna": series, "genes": snapshots}[job](n_fits), pj.infer_many
    spans: list[tuple[float, float]] = []

    def note(event: str, start: float, end: float, **_: Any) -> None:
        if "/compile/" in event:
            spans.append((start, end))

    jax.monitoring.register_event_time_span_listener(note)
    seconds, fits = timed(lambda: infer_many(model, data, by="gene", method=method, seed=1))
    # Traces lie inside each other, so each moment counts once.
    compiling = reached = 0.0
    for start, end in sorted(spans):
        compiling, reached = compiling + max(0.0, end - max(start, reached)), max(reached, end)
    return {
        "n_fits": n_fits,
        "n_not_ok": int((fits.fits["status"] != "ok").sum()),
        "ess": pj.summary(fits)["ess"].groupby("gene").min().median(),
        "seconds": seconds,
        "compiling": compiling,
        "rate": n_fits / (seconds - compiling),
        "device": fits.attrs["device"],
    }
