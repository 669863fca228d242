"""Why a solve ended early."""

from enum import IntEnum


class Failure(IntEnum):
    NONE = 0
    STEP_LIMIT = 1
    NOT_FINITE = 2
    BAD_START = 3
    NEGATIVE_PROPENSITY = 4
    NEGATIVE_AMOUNT = 5
    NEGATIVE_VARIANCE = 6
    UNSETTLED = 7
    PAST_BOUND = 8
    BAD_EVENT = 9


def failure_reasons(max_steps: int) -> tuple[str, ...]:
    """Code c has the reason at c - 1. Each completes "The solve ..." or "The evaluation ..."."""
    return (
        f"needed more than {max_steps:,} solver steps from one time to the next (max_steps)",
        "met an infinite or undefined amount or rate",
        "started from a negative or undefined amount",
        "met a negative propensity",
        "drove an amount below zero",
        "gave a negative variance",
        "found no steady state to start from",
        "drove an amount past its bound",
        "met an event with an undefined time or value, or one that put an amount below zero or past a bound",
    )
