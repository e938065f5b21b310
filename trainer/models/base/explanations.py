"""The explanations that a model can declare. The exporter builds the tables that each one needs.

Explanations by the user's history, by social terms and by topics need no declaration: they follow from the scorer.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class FriendExplanation:
    """Accounts that the user follows have the item as a positive."""


@dataclasses.dataclass(frozen=True)
class LeaderExplanation:
    """Opinion leaders that the user follows rated, tagged or reviewed the item."""

    num_leaders: int | None
    """None selects the default of `select_leaders`."""
    min_uses: int
    """The minimum frequency of a tag or a word that counts as an opinion."""


@dataclasses.dataclass(frozen=True)
class PathExplanation:
    """An entity of the knowledge graph links the item to one of the user's positives."""


type Explanation = FriendExplanation | LeaderExplanation | PathExplanation
