# /// script
# requires-python = ">=3.12"
# dependencies = ["millipede-regression"]
# [tool.uv]
# override-dependencies = ["polyagamma>=2"]  # the version that it pins no longer builds
# ///
"""Run millipede, in an environment of its own, on each line of JSON that comes in."""

import json
import sys
import time
import warnings

import pandas as pd
import torch
from millipede import BernoulliLikelihoodVariableSelector, NormalLikelihoodVariableSelector

torch.set_num_threads(1)
warnings.filterwarnings("ignore", "The given NumPy array is not writable")
for line in sys.stdin:
    job = json.loads(line)
    frame = pd.DataFrame(job["X"]).rename(columns=str).assign(y=job["y"]).astype(float)
    p, start = len(job["X"][0]), time.process_time()
    kind = (
        BernoulliLikelihoodVariableSelector if job["binary"] else NormalLikelihoodVariableSelector
    )
    selector = kind(frame, "y", S=min(5, p / 2))
    selector.run(verbosity=None, seed=0)
    seconds = time.process_time() - start
    print(json.dumps([selector.beta.tolist(), selector.pip.tolist(), seconds]), flush=True)
