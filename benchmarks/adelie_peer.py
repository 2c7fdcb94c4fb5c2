# /// script
# requires-python = ">=3.12,<3.13"
# dependencies = ["adelie"]  # it needs NumPy 1
# ///
"""Run adelie, in an environment of its own, on the file that each incoming line names."""

import json
import sys
import time

import adelie
import numpy as np

FAMILIES = {
    "gaussian": lambda job: adelie.glm.gaussian(job["y"]),
    "binomial": lambda job: adelie.glm.binomial(job["y"]),
    "cox": lambda job: adelie.glm.cox(np.zeros(len(job["y"])), job["y"], job["event"]),
}

for line in sys.stdin:
    job = dict(np.load(line.strip()))
    start = time.process_time()
    X = job["X"]
    spread = np.maximum(X.std(0), 1e-12)
    X = np.asfortranarray((X - X.mean(0)) / spread)
    family = FAMILIES[str(job["family"])](job)
    options = {"groups": job["groups"], "progress_bar": False}
    found = adelie.cv_grpnet(X, family, min_ratio=0.01, lmda_path_size=50, seed=0, **options)
    # The final fit follows the same strengths down to the best one.
    strengths = found.lmdas[: found.best_idx + 1]
    fit = adelie.grpnet(X, family, lmda_path=strengths, early_exit=False, **options)
    slopes = fit.betas[-1].toarray()[0] / spread
    level = fit.intercepts[-1] - job["X"].mean(0) @ slopes
    print(json.dumps([slopes.tolist(), level, time.process_time() - start]), flush=True)
