"""The SavedModel: its signatures, publication, loading and batch prediction."""
