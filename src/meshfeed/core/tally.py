"""What each step cost and counted, kept apart from the steps themselves."""

from collections import defaultdict


class Tally:
    """Figures by step number. Each job fills its own, and the driver adds them up."""

    def __init__(self) -> None:
        self.figures: defaultdict[tuple[int, str], float] = defaultdict(int)

    def add(self, step: int, what: str, amount: float) -> None:
        self.figures[step, what] += amount

    def absorb(self, other: "Tally") -> None:
        for key, amount in other.figures.items():
            self.figures[key] += amount

    def by_step(self) -> defaultdict[int, dict[str, float]]:
        steps: defaultdict[int, dict[str, float]] = defaultdict(dict)
        for (step, what), amount in self.figures.copy().items():  # another thread may be adding
            steps[step][what] = amount
        return steps
