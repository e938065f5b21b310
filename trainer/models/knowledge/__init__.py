"""Models that also learn from a knowledge graph."""
