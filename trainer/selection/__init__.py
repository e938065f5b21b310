"""Model selection on the validation split."""
