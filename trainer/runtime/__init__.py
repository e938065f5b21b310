"""Process-level services for training: console, devices, signals and ID hashing."""
