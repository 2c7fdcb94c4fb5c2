"""The compiled density: an accelerator for the posterior that `posterior/model.py` defines.

A PyMC model is compiled anew for each data set, which takes many seconds. This is the same log
density with its gradient, compiled once for all data. Start reading at `density.log_density`.
"""
