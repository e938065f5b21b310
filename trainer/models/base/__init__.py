"""The base classes of models, and the declarations that the trainer and the exporter read from them."""
