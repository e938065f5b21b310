"""The prediction tasks that a job can run."""

import enum


class Task(enum.StrEnum):
    """What a model predicts. The values are those of the `task` setting."""

    RANKING = "ranking"
    RATING = "rating"
    CLICK = "click"

    @property
    def predicts_ratings(self) -> bool:
        """Whether scores are ratings on the scale of the data."""
        return self is Task.RATING

    @property
    def predicts_clicks(self) -> bool:
        """Whether scores are click logits."""
        return self is Task.CLICK
