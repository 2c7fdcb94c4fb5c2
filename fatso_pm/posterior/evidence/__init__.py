"""Bayes factors for rules. See docs/mathematics.md, "The mass of a set"."""
