"""Chooses the section builder by the type of an analysis result."""

import functools

from trainer.report.analyses import ensemble, general, models
from trainer.report.sections import Section


@functools.singledispatch
def build_sections(result: object) -> list[Section]:
    """Convert an analysis result to report sections. Add a result type with `build_sections.register`."""
    raise TypeError(f"No report section is registered for the analysis result type {type(result).__name__}.")


# Each builder is registered for the annotated type of its parameter.
build_sections.register(ensemble.build_search_sections)
build_sections.register(ensemble.build_ablation_sections)
build_sections.register(general.build_sparsity_sections)
build_sections.register(general.build_graph_noise_sections)
build_sections.register(general.build_review_gain_sections)
build_sections.register(models.build_friend_influence_sections)
build_sections.register(models.build_hard_negative_sections)
build_sections.register(models.build_leader_sections)
build_sections.register(models.build_topic_sections)
