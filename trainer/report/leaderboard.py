"""The leaderboard of `trainer.compare`, as JSON, HTML and console text."""

import dataclasses
import json
from collections.abc import Sequence

from trainer.report.html import render_page
from trainer.report.sections import Plot, Section, Table
from trainer.report.text import format_summary

JSON_PREFIX = '{\n  "leaderboard": '
"""Identifies a file that `Leaderboard.to_json_text` produced."""
NOTES = (
    "± is the half-width of the 95% confidence interval over test users or ratings. p is the p-value of a paired "
    "t-test against the first row.",
    "Cold users are the quarter with the fewest training interactions. Tail is the recall on all but the most popular "
    "fifth of the items. Novelty is the mean of -log2 of the fraction of users who interacted with a recommended "
    "item. ms is the export's median latency for one user, without a server.",
)


@dataclasses.dataclass(frozen=True)
class SecondaryMetrics:
    """The leaderboard's columns beside the primary metric. `NOTES` defines them."""

    recall: float
    cold_user_score: float
    tail_recall: float | None
    coverage: float
    novelty: float
    training_seconds: float
    latency_ms: float


@dataclasses.dataclass(frozen=True)
class LeaderboardEntry:
    """One model's test results. `p_value` is None for the best model."""

    model_name: str
    score: float
    margin: float
    p_value: float | None
    secondary: SecondaryMetrics


@dataclasses.dataclass(frozen=True)
class Leaderboard:
    """The `entries`, best first by `metric_name`, and the error message of each model that failed."""

    metric_name: str
    entries: Sequence[LeaderboardEntry]
    errors: dict[str, str]

    def to_json_text(self) -> str:
        return json.dumps(self._build_tables(), indent=2) + "\n"

    def render_html(self) -> str:
        tables = self._build_tables()
        plot = Plot.from_table(tables["leaderboard"], "model", self.metric_name, [self.metric_name], "bars")
        return render_page("Hearsay leaderboard", [Section("Test results", NOTES, tables, [plot])])

    def format_summary(self) -> str:
        return format_summary(list(self._build_tables().values()))

    def _build_tables(self) -> dict[str, Table]:
        results = [
            {
                "model": entry.model_name,
                self.metric_name: entry.score,
                "±": entry.margin,
                "p": entry.p_value,
                "recall": entry.secondary.recall,
                "cold users": entry.secondary.cold_user_score,
                "tail": entry.secondary.tail_recall,
                "coverage": entry.secondary.coverage,
                "novelty": entry.secondary.novelty,
                "train s": entry.secondary.training_seconds,
                "ms": entry.secondary.latency_ms,
            }
            for entry in self.entries
        ]
        failures = [{"model": name, "failed": message} for name, message in self.errors.items()]
        return {"leaderboard": results, "failed": failures}
