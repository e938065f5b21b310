"""The model config, and the loading and unloading of model versions."""
