"""Three answers on the prostate data: a sparse mode, the posterior and inclusion probabilities."""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

import fatso_pm as fp
from fatso_pm.plots import plot_intervals

data = pd.read_csv(Path(__file__).parents[1] / "data" / "prostate_1996.csv")
reg = fp.Regression("lpsa ~ .", data)
print(reg, "The first run compiles the solver and the samplers; later runs reuse them.", sep="\n\n")

print("\n1. A sparse mode: the best fit with at most three terms\n")
fit = reg.tune(max_selected=3)
print(fit)

print("\n2. The posterior: how uncertain each coefficient is\n")
idata = reg.sample(random_seed=1)
print(reg.summary(idata, fit).round(3).to_string())

print("\n3. Inclusion probabilities: which predictors matter, and how sure that is\n")
found = reg.select(random_seed=1)
print(f"{found}\n\nSelected: {', '.join(found.selected)}")

_, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
plot_intervals(fit, idata, ax=left)
found.plot(right)
plt.savefig("forest.png", dpi=100)
print("\nSaved forest.png")
