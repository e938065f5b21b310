"""Ranking models that use the follow graph: GoRec and social Poisson factorization."""
