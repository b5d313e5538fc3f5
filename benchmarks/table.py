"""Printing figures as the tables of docs/performance.md."""

import statistics


def spread(samples: list[float]) -> str:
    return f"{statistics.median(samples):.2f} ({min(samples):.2f} to {max(samples):.2f})"


def show(*rows: list[str]) -> None:
    heading, *body = rows
    print("", *(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *body)), sep="\n", flush=True)


class Targets:
    def __init__(self) -> None:
        self.rows = [["Measure", "Result", "Target", ""]]

    def add(self, measure: str, result: float, limit: float, unit: str = "", least: bool = False) -> None:
        digits = 0 if unit == " MB" else 2
        self.rows.append(
            [
                measure,
                f"{result:.{digits}f}{unit}",
                f"at {'least' if least else 'most'} {limit:.{digits}f}{unit}",
                "met" if (result >= limit if least else result <= limit) else "missed",
            ]
        )
