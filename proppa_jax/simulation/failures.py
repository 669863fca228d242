"""A count of the paths that failed, and why."""

from collections import Counter

import numpy as np

from proppa_jax.network.network import Network
from proppa_jax.simulation.status import Status

N_CODES = max(Status) + 1


def count_failures(
    network: Network | None, status: np.ndarray, culprit: np.ndarray, max_events: int
) -> Counter[str]:
    """The number of failed paths for each reason. A reason completes the sentence "The path ..."."""
    failed = np.flatnonzero(status)
    reasons: Counter[str] = Counter()
    kinds, counts = np.unique(N_CODES * (culprit[failed] + 1) + status[failed], return_counts=True)
    for kind, count in zip(kinds.tolist(), counts.tolist(), strict=True):
        place, code = divmod(kind, N_CODES)
        reason = Status(code).reason.format(max_events=max_events)
        if network and place and code == Status.BAD_EVENT:
            reason += f" in '{network.events[place - 1].label}'"
        elif network and place:
            reason += f" in reaction '{network.reactions[place - 1].name}'"
        reasons[reason] += count
    return reasons


def failure_text(reasons: Counter[str]) -> str:
    return "; ".join(f"{count:,} {reason}" for reason, count in reasons.most_common())
