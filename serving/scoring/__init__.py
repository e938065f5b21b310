"""Scorers: the nests of tensors that turn a query into item scores, in evaluation and in an export."""
