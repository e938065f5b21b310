"""The memory budgets and the dual solution of the item-based models."""

import numpy as np
import pytest
import scipy.sparse

from preprocessing.sparse import keep_top_entries
from preprocessing.synthetic_data import generate_shop
from tests.support.helpers import build_dataset, compute_dense_scores, make_model
from tests.trainer.models.reference import get_reference
from tests.trainer.models.reference.common import get_positives
from trainer.layers.linear.item_weights import ENTRY_BYTES


def test_ease_is_exact_with_fewer_users_than_items(tmp_path):
    model = make_model(build_dataset(generate_shop(0, 40, 120).write(tmp_path)), "ease", regularization=5)
    expected = get_reference("ease")(model)
    assert expected.shape[0] < expected.shape[1]
    np.testing.assert_allclose(compute_dense_scores(model.build_scorer(), expected.shape), expected, atol=1e-4)


@pytest.mark.parametrize(("name", "memory_gb"), [("ease", 1.2e-3), ("item_filter", 4e-4)])
def test_weights_fit_memory_budget_and_approximate_exact_scores(tmp_path, name, memory_gb):
    model = make_model(build_dataset(generate_shop(0, 900, 500).write(tmp_path)), name, memory_gb=memory_gb)
    scorer = model.build_scorer()
    assert 0 < len(scorer.terms[0].right.values) * ENTRY_BYTES <= memory_gb * 1e9
    exact = get_reference(name)(model)
    is_unseen = get_positives(model) == 0
    assert np.corrcoef(compute_dense_scores(scorer, exact.shape)[is_unseen], exact[is_unseen])[0, 1] > 0.7


def test_keep_top_entries_keeps_largest_magnitudes_of_each_row():
    weights = scipy.sparse.csr_array(np.array([[1, -5, 3, 0], [0, 0, 0, 0], [0, 2, 0, 0], [4, 0.5, 0, 6]], np.float32))
    assert keep_top_entries(weights, 2).toarray().tolist() == [[0, -5, 3, 0], [0, 0, 0, 0], [0, 2, 0, 0], [4, 0, 0, 6]]
