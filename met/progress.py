"""How long work tells its caller how far it has come."""

from collections.abc import Callable

Progress = Callable[[int, int], None]  # given the steps done, and the steps in all


def silent(done: int, total: int) -> None:
    """For a caller that shows no progress."""
