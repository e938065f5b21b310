"""Assignment of interactions to the training, validation and test splits."""
