"""Fit the DUSP1 smFISH time course, and compare the predicted histograms with the data's.

The counts are from MunskyGroup/SSIT (Popinga, Forman, Svetlov, Vo and Munsky; BSD 3-Clause).
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd

import proppa_jax as pj

MODEL = Path(__file__).resolve().parents[1] / "models" / "dusp1.proppa"


def read_cells(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "observations" / "smfish_dusp1.csv", usecols=["time", "RNA_nuc"])


def compared(model: pj.Model, cells: pd.DataFrame, params: dict[str, float]) -> pd.DataFrame:
    """At each time: the means and sds, and the largest gap between the two distribution functions."""
    law = pj.distribution(model, np.unique(cells["time"]), params=params, tolerance=1e-6)
    counts, rows = law["count"].values, {}
    for minute, seen in cells.groupby("time")["RNA_nuc"]:
        predicted = law["marginal"].sel(time=minute, species="RNA_nuc").values
        mean, below = predicted @ counts, np.searchsorted(np.sort(seen), counts, side="right") / len(seen)
        rows[minute] = {
            "mean": seen.mean(),
            "predicted mean": mean,
            "sd": seen.std(),
            "predicted sd": np.sqrt(predicted @ (counts - mean) ** 2),
            "gap": np.abs(predicted.cumsum() - below).max(),
        }
    return pd.DataFrame(rows).T.rename_axis("time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", nargs="?", type=Path, default=Path("../shared/data"), help="the data's folder"
    )
    model, cells = pj.load(MODEL), read_cells(parser.parse_args().data)
    wall, cpu = time.perf_counter(), time.process_time()
    fit = pj.infer(model, pj.read_data(cells, snapshots=True), method="exact", seed=1)
    print(f"{time.perf_counter() - wall:.0f} s, and {time.process_time() - cpu:.0f} s of CPU time")
    print(pj.summary(fit))
    print({name: fit.attrs[name] for name in ("target_met", "n_divergences", "n_cut_off", "n_warmup")})
    print(compared(model, cells, {name: float(fit.posterior[name].mean()) for name in model.priors}).round(2))


if __name__ == "__main__":
    main()
