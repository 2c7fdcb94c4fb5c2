"""Random regressions, checked against Clarabel.

    python -m tests.differential 0 5000 --job map

A seed gives one problem (`cases`, with `data` and `rules`), which is feasible by construction.
`objective` evaluates it in NumPy, `judge` looks for a better point, and `jobs` runs the package.
"""
