"""A compiled sampler for FATSO with a point mass at zero for each term.

See docs/mathematics.md, "FATSO with a point mass at zero".
"""
