"""Converts the typed results of model selection and analysis to report sections."""
