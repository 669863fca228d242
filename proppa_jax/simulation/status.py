"""How a path ended."""

from enum import IntEnum


class Status(IntEnum):
    FINISHED = 0
    EVENT_BUDGET = 1
    BAD_PROPENSITY = 2
    BAD_INITIAL_COUNT = 3
    COUNT_OVERFLOW = 4
    DIVERGES = 5
    UNSETTLED = 6
    SOLVER_FAILED = 7
    NO_HIDDEN_PATH = 8
    BAD_EVENT = 9

    @property
    def reason(self) -> str:
        """Completes the sentence "The path ..."."""
        return _REASONS[self]


_REASONS = {
    Status.FINISHED: "finished",
    Status.EVENT_BUDGET: "reached the cap of {max_events:,} events (max_events)",
    Status.BAD_PROPENSITY: "met a negative, infinite or undefined propensity",
    Status.BAD_INITIAL_COUNT: "started from a count that is negative, past a bound or not a whole number",
    Status.COUNT_OVERFLOW: "reached a count too large to hold exactly",
    Status.DIVERGES: "had no stationary law to start from, since a mean count grows without bound",
    Status.UNSETTLED: (
        "had not settled to a stationary law within {max_events:,} events "
        "(there may be none; otherwise raise max_events, or set burn_in)"
    ),
    Status.SOLVER_FAILED: "could not be solved (pj.moments says why)",
    Status.NO_HIDDEN_PATH: "had parameters under which the data are impossible, or cannot be scored",
    Status.BAD_EVENT: "met an undefined value, or a count below zero or past a bound,",
}
