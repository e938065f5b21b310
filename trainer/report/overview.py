"""The report of one job: the sections that every report has, around those of its analyses."""

import dataclasses
import functools
from collections.abc import Sequence

from preprocessing.dataset.manifest import Manifest, describe_manifest
from trainer.analysis.ablation import AblationResult
from trainer.evaluation.gate import GateResult
from trainer.report.analyses.dispatch import build_sections
from trainer.report.analyses.ensemble import describe_ablation, describe_search
from trainer.report.html import render_page
from trainer.report.metrics import ExperimentMetrics, SplitMetrics
from trainer.report.sections import Plot, Section, Table
from trainer.report.text import format_summary
from trainer.selection.results import Selection

RANKING_COLUMNS = ("users", "recall@20", "ndcg@20", "hit_rate@20", "ncrr", "coverage@20")
RATING_COLUMNS = ("ratings", "mse", "rmse", "mae", "recall@20", "ndcg@20")
CLICK_COLUMNS = ("impressions", "auc", "accuracy", "f1", "recall@20", "ndcg@20")
NEW_ITEM_COLUMNS = ("items", "users", "recall@20", "random_recall@20", "ndcg@20")


@dataclasses.dataclass(frozen=True)
class JobReport:
    """The results of one job, which it renders as HTML and as console text.

    Attributes:
        model_name: `model.name` from the config.
        manifest: Describes the dataset.
        metrics: The evaluation results.
        selection: The selected model or ensemble.
        analyses: Results for which a `build_sections` implementation is registered.
        gate: The gate's decision, if it ran.
        shows_user_ids: If false, user IDs in tables are replaced by sequence numbers.
    """

    model_name: str
    manifest: Manifest
    metrics: ExperimentMetrics
    selection: Selection
    analyses: Sequence[object]
    gate: GateResult | None
    shows_user_ids: bool

    @functools.cached_property
    def analysis_sections(self) -> list[Section]:
        """The sections of `analyses`, including those that the page omits because they are empty."""
        sections = [section for result in self.analyses for section in build_sections(result)]
        return [self._apply_privacy(section) for section in sections]

    def render_html(self, examples: Section) -> str:
        """Return `report.html`, with the given section of example recommendations."""
        sections = [
            Section("Conclusion", self._describe_conclusion()),
            Section("Results", self._describe_protocol(), self._build_result_tables()),
            *self._build_training_sections(),
            *self.analysis_sections,
            self._apply_privacy(examples),
            Section("Data", describe_manifest(self.manifest)),
        ]
        visible_sections = [section for section in sections if not section.is_empty]
        return render_page(f"Hearsay report: {self.model_name}", visible_sections)

    def format_summary(self, footer: Sequence[str]) -> str:
        """Return the result tables, the conclusion and the lines of `footer` as console text."""
        tables = self._build_result_tables()
        names = ["validation", "test"]
        if self.manifest.split.kind == "items":
            names.append("new_items")
        return format_summary([tables[name] for name in names], self._describe_conclusion(), footer)

    def _apply_privacy(self, section: Section) -> Section:
        return section if self.shows_user_ids else section.hide_user_ids()

    def _build_result_tables(self) -> dict[str, Table]:
        """An ensemble has no validation table, because it was trained on the validation users."""
        validation = (
            [] if self.selection.is_ensemble else self._build_split_table("validation", self.metrics.validation)
        )
        new_item_metrics = self.metrics.test.new_items
        new_items = []
        if new_item_metrics["users"]:
            new_items = [
                {"among new items": self.model_name} | {key: new_item_metrics[key] for key in NEW_ITEM_COLUMNS}
            ]
        test = self._build_split_table("test", self.metrics.test)
        return {"test": test, "validation": validation, "new_items": new_items}

    def _build_split_table(self, split_name: str, metrics: SplitMetrics) -> Table:
        baseline_label = "popularity"
        if self.metrics.protocol.task.predicts_ratings:
            columns = RATING_COLUMNS
            baseline_label = "mean, popularity"
        else:
            columns = CLICK_COLUMNS if "accuracy" in metrics.model else RANKING_COLUMNS
        rows = {self.model_name: metrics.model, baseline_label: metrics.popularity, "new users": metrics.new_users}
        count_column = columns[0]
        return [
            {split_name: label} | {column: values.get(column) for column in columns}
            for label, values in rows.items()
            if values.get(count_column, values["users"])
        ]

    def _describe_protocol(self) -> list[str]:
        protocol = self.metrics.protocol
        notes = [
            "The full catalog is ranked. The first two rows cover users with training interactions. New users are "
            "scored as they are served."
        ]
        if self.selection.is_ensemble:
            notes.append("Validation metrics are omitted, because the ensemble was trained on the validation split.")
        if protocol.chosen:
            values = ", ".join(f"{key} = {value:g}" for key, value in protocol.chosen.items())
            notes.append(f"Selected on validation: {values}.")
        if protocol.refit:
            notes.append("After evaluation, the model was refitted on all rows for the export.")
        if protocol.non_clicks == "sampled":
            notes.append("Each click is paired with one sampled item that its user never interacted with.")
        return notes

    def _build_training_sections(self) -> list[Section]:
        """A closed-form model has no learning curves, and so no section."""
        protocol = self.metrics.protocol
        history = self.metrics.history
        losses = {name: [epoch_losses[name] for epoch_losses in history.losses] for name in history.losses[0]}
        if not losses:
            return []
        epoch_count = len(history.losses)
        plots = [
            Plot("epoch", "training loss", range(1, epoch_count + 1), losses),
            Plot("epoch", f"validation {protocol.stopping_metric}", history.scored_epochs, {"score": history.scores}),
        ]
        note = f"The best epoch of {protocol.models[0]} was {protocol.best_epoch} of {epoch_count}."
        return [Section("Training", [note], plots=plots)]

    def _describe_conclusion(self) -> list[str]:
        lines = [self._describe_test_result()]
        if self.selection.search:
            lines += describe_search(self.selection.search)
        for result in self.analyses:
            if isinstance(result, AblationResult):
                lines += describe_ablation(result)
        if self.gate:
            lines.append(describe_gate(self.gate))
        return lines

    def _describe_test_result(self) -> str:
        name = self.model_name
        task = self.metrics.protocol.task
        model = self.metrics.test.model
        baseline = self.metrics.test.popularity
        if task.predicts_ratings and model.get("ratings"):
            return (
                f"On {model['ratings']:,} test ratings, {name} has a mean squared error of {model['mse']:.4f}. "
                f"Always predicting the mean has {baseline['mse']:.4f}."
            )
        if task.predicts_clicks and "auc" in model:
            return (
                f"On {model['impressions']:,} test rows, {name} has an AUC of {model['auc']:.4f}. "
                f"The popularity baseline has {baseline['auc']:.4f}."
            )
        margin = self.metrics.test_margin
        if margin is None:
            return "No user has both training and test interactions, so nothing was measured."
        gain = model["ndcg@20"] - baseline["ndcg@20"]
        if abs(gain) <= margin:
            comparison = "does not differ significantly from"
        else:
            comparison = "outperforms" if gain > 0 else "underperforms"
        return (
            f"{name} {comparison} the popularity baseline: NDCG@20 is {model['ndcg@20']:.4f} against "
            f"{baseline['ndcg@20']:.4f}, a difference of {gain:+.4f} ± {margin:.4f} over {model['users']:,} test "
            f"users. {model['hit_rate@20']:.0%} of them have a held-out item in their top 20."
        )


def describe_gate(gate: GateResult) -> str:
    """Return the gate's decision and its evidence."""
    decision = "The new model passed the gate." if gate.passed else "The gate rejected the new model."
    return f"{decision} {gate.message}"
