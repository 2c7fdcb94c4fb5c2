"""Run chains in threads, with a progress bar, until they are done or the user interrupts."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
from rich.console import Console
from rich.progress import Progress

from fatso_pm.posterior.selection.setup import Setup
from fatso_pm.samplers.records import pack
from fatso_pm.samplers.zeros.sweep import SCALARS, run
from fatso_pm.tuning.parallel import PATIENCE

# The sweeps of each stage of warm-up. The coordinates are adapted before each.
WARM_UP = (50, 100, 150)
POLL = 0.1  # seconds between looks at the progress


class Chains:
    """The chains of one call. Every other one starts from the pilot fit, and the rest empty.

    ``interrupted`` says whether the user has stopped them.
    """

    def __init__(self, setup: Setup, rngs: list[np.random.Generator], progressbar: bool) -> None:
        self.setup = setup
        self.rngs = rngs
        self.states = [setup.start(from_pilot=chain % 2 == 0) for chain in range(len(rngs))]
        self.packed = [pack(state) for state in self.states]
        self.interrupted = False
        self.progressbar = progressbar
        self.began = time.monotonic()

    def _total(self, field: str) -> float:
        return float(sum(packed.record[field].item() for packed in self.packed))

    @property
    def work(self) -> float:
        """About how many multiplications all chains have made."""
        return self._total("work")

    def _wait(self, futures: list, title: str, sweeps: int) -> None:
        patience_left = self.began + PATIENCE - time.monotonic()
        if not self.progressbar or not wait(futures, patience_left).not_done:
            return
        console = Console(stderr=True, force_jupyter=False)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(title, total=sweeps)
            while wait(futures, POLL).not_done:
                bar.update(task, completed=self._total("sweeps"))

    def draw(self, count: int, thin: int, title: str, adapting: bool = False) -> np.ndarray:
        """Return draws by chain, draw and value; after an interrupt, as many as all chains have."""
        draws = np.empty((len(self.rngs), count, len(self.setup.columns) + SCALARS))
        for packed in self.packed:
            packed.record["sweeps"] = 0
        # With a thread each, however few the cores, all chains have draws when an interrupt comes.
        with ThreadPoolExecutor(len(self.rngs)) as pool:
            futures = [
                pool.submit(run, self.model.record, packed.record, rows, thin, adapting, rng)
                for packed, rows, rng in zip(self.packed, draws, self.rngs, strict=True)
            ]
            try:
                self._wait(futures, title, len(futures) * count * thin)
                wait(futures)
            except KeyboardInterrupt:
                self.interrupted = True
                for packed in self.packed:
                    packed.record["stop"] = 1
        return draws[:, : min(future.result() for future in futures)]

    def warm_up(self) -> None:
        """Adapt the coordinates and the step sizes."""
        for sweeps in WARM_UP:
            records = np.concatenate([packed.record for packed in self.packed])
            sigma, parameter = records["sigma"], records["observed"]["parameter"]
            self.model = self.setup.adapt(self.states, np.median(sigma), np.median(parameter))
            self.draw(1, sweeps, "Warming up", adapting=True)
            if self.interrupted:
                raise KeyboardInterrupt
