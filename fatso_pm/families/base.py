"""The protocol of a family: all that the rest of the package may ask of a likelihood.

A family is a frozen dataclass whose fields are the arguments of the function that makes it. It
writes the abstract methods, and overrides the others where their defaults are wrong for it. No
code outside this folder asks which family it has. See "Adding a family" in docs/development.md.

Throughout, ``eta`` is the linear predictor of each row, with the offset. PyMC is slow to import
and a mode does not need it, so the methods that build graphs import it themselves.
"""

from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from dataclasses import fields
from typing import Any, ClassVar, NamedTuple, Self, override

import numpy as np
import pandas as pd
from scipy import sparse, special

from fatso_pm.design.matrix import Matrix
from fatso_pm.errors import OWN_MODEL, NoModeError
from fatso_pm.families.compiled import CompiledLikelihood
from fatso_pm.families.response import MAX_COUNT, Response, finite

# A row's working weight is at least this share of the average, and this much outright.
LEAST_WEIGHT_SHARE, LEAST_WEIGHT = 1e-4, 1e-12
# Twice the log of the largest count that floating point holds. No exposures differ by so much.
WIDEST_OFFSET = 2 * np.log(MAX_COUNT)


class Parameter(NamedTuple):
    """A positive parameter that shapes the loss, such as the negative binomial's ``alpha``.

    ``value`` is None if it is unknown. The mode then seeks it between ``lowest`` and ``highest``,
    and the posterior gives it the prior that ``prior`` spells out. The search assumes that a larger
    value gives the data more weight, so use a precision or a shape, and not a dispersion. See
    docs/mathematics.md, "A family's own parameter".
    """

    name: str
    value: float | None
    lowest: float
    highest: float
    prior: str


class Contrasts(NamedTuple):
    """The margins ``operator @ eta``, through which a loss sees the linear predictor.

    The loss falls towards a limit as a margin grows, unless that is ``pinned``: then the loss
    grows whichever way it runs. ``mass`` counts the observations behind each.
    """

    operator: sparse.csr_array
    pinned: np.ndarray
    mass: np.ndarray


class Sandwich(NamedTuple):
    """Row weights for the covariance ``inv(X' C X) (X' V X) inv(X' C X)`` of an estimate."""

    curvature: np.ndarray
    variance: np.ndarray


class Baseline(NamedTuple):
    """The event times of each stratum, in order, with the weight of the events at each.

    ``log_at_risk`` has a row for each linear predictor. Breslow's baseline hazard rises at each
    time by ``deaths / exp(log_at_risk)``.
    """

    stratum: np.ndarray
    time: np.ndarray
    deaths: np.ndarray
    log_at_risk: np.ndarray


class Family(metaclass=ABCMeta):
    """A likelihood for `Regression`. The functions of `fatso_pm.families` make them.

    Attributes
    ----------
    name
        The name of the function that makes it.
    has_intercept
        False if adding a constant to ``eta`` leaves the loss unchanged.
    has_sigma
        Whether the loss is half a sum of squares, which ``sigma**2`` divides in the likelihood.
    has_trials
        Whether predictive draws need the trials of each row.
    has_baseline
        Whether the response is a time, with a `baseline` hazard that gives survival curves.
    in_response_units
        Whether ``eta`` has the response's units, so that default priors must be scaled to it.
    compares_rows
        Whether the loss compares rows with each other, and is no sum over them.
    predicted_name
        For a likelihood that is no model of the response, what `Regression.predict` calls the
        `mean` that it returns in the response's place.
    """

    name: ClassVar[str]
    has_intercept: ClassVar[bool] = True
    has_sigma: ClassVar[bool] = False
    has_trials: ClassVar[bool] = False
    has_baseline: ClassVar[bool] = False
    in_response_units: ClassVar[bool] = False
    compares_rows: ClassVar[bool] = False
    predicted_name: ClassVar[str | None] = None

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that make this family again, which is how it is stored."""
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def __repr__(self) -> str:
        shown = [
            f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}"
            for name, value in self.arguments.items()
            if value is not None and name not in self.columns
        ]
        return f"{self.name}({', '.join(shown)})"

    # Reading the response

    @property
    def columns(self) -> dict[str, Any]:
        """The further columns that the family needs, by role."""
        return {}

    def read(self, y: pd.Series, extras: dict[str, pd.Series]) -> Response:
        """Check the response and gather what belongs to it."""
        ones = np.ones(len(y))
        weights = finite("weights", extras["weights"]) if "weights" in extras else ones
        if (weights < 0).any() or not weights.any():
            raise ValueError("weights must be at least 0, and not all 0.")
        offset = finite("offset", extras["offset"]) if "offset" in extras else np.zeros(len(y))
        outcome = {"trials": ones, "status": ones, **self.outcome(str(y.name), y, extras)}
        return Response(weights=weights, offset=offset, **outcome)

    def outcome(self, name: str, y: pd.Series, extras: dict[str, pd.Series]) -> dict[str, Any]:
        """Return the checked fields of the `Response` that the family sets: at least ``y``."""
        if isinstance(y.dtype, pd.CategoricalDtype) and y.cat.ordered:
            if not pd.api.types.is_numeric_dtype(y.cat.categories):
                raise ValueError(
                    f"{name!r} is ordinal, and Regression has no ordinal family. Make its codes "
                    f"the response, as from .cat.codes. {OWN_MODEL}"
                )
        return {"y": finite(name, y)}

    def check(self, response: Response, free_intercept: bool) -> None:  # noqa: B027
        """Refuse a response for which no mode can exist."""

    # The link

    @abstractmethod
    def mean(self, eta: np.ndarray) -> np.ndarray:
        """Return what is predicted at ``eta``."""

    @abstractmethod
    def link(self, mean: np.ndarray) -> np.ndarray:
        """Invert `mean`. A value that it cannot reach gives an infinite ``eta``."""

    @property
    def decreasing(self) -> bool:
        """Whether the mean falls as ``eta`` rises."""
        return False

    def mean_label(self, name: str, response: Response) -> str:
        """Return what a plot calls the `mean` of a response with this name."""
        return f"mean {name}"

    @property
    def gives_ratios(self) -> bool:
        """Whether ``exp`` of a coefficient is a ratio, as of odds, rates or hazards."""
        return False

    @property
    def ceiling(self) -> float | None:
        """The largest valid ``eta``. There, `events` have a pole; other rows' loss is linear."""
        return None

    # The loss, which is convex in eta

    @abstractmethod
    def level(self, response: Response) -> float:
        """Return roughly the intercept of the model with no predictors, whatever `parameter` is."""

    @abstractmethod
    def losses(self, eta: np.ndarray, response: Response) -> np.ndarray:
        """Return each row's loss before weights: minus its log-likelihood, where it has one."""

    @abstractmethod
    def derivatives(
        self, eta: np.ndarray, response: Response
    ) -> tuple[np.ndarray, np.ndarray | Callable]:
        """Return the gradient of `loss` in ``eta``, and its Hessian: a diagonal or a product."""

    def loss(self, eta: np.ndarray, response: Response) -> float:
        """Return the weighted sum of the `losses`."""
        return float(response.weights @ self.losses(eta, response))

    def deviances(self, eta: np.ndarray, response: Response) -> np.ndarray:
        """Return twice the `losses`, less those of a perfect fit at the same `parameter`."""
        return 2 * self.losses(eta, response)

    def deviance(self, eta: np.ndarray, response: Response) -> float:
        """Return the weighted sum of the `deviances`."""
        return float(response.weights @ self.deviances(eta, response))

    def residuals(self, eta: np.ndarray, response: Response) -> np.ndarray:
        """Return what was observed less what is expected, for each trial."""
        return response.y / response.trials - self.mean(eta)

    def baseline(self, eta: np.ndarray, response: Response) -> Baseline:
        """Return the baseline hazard under each row of ``eta``, if the family `has_baseline`."""
        raise NotImplementedError(f"{self} has no baseline hazard.")

    def curvatures(self, eta: np.ndarray, response: Response) -> np.ndarray:
        """Return the Hessian's diagonal, or for a loss that `compares_rows` one that is like it."""
        return np.asarray(self.derivatives(eta, response)[1])

    @property
    def kink_slopes(self) -> tuple[float, float] | None:
        """For a piecewise-linear loss, its slopes in ``eta`` below and above the response."""
        return None

    # An extra parameter

    @property
    def parameter(self) -> Parameter | None:
        """The parameter beside ``eta`` that shapes the loss. Sigma only scales it, and is none."""
        return None

    @property
    def unknown_parameter(self) -> Parameter | None:
        """The `parameter`, if it is to be estimated. The loss can only be used `at` some value."""
        parameter = self.parameter
        return parameter if parameter and parameter.value is None else None

    def at(self, value: float) -> Self:
        """Return the family with its `parameter` at this value."""
        raise NotImplementedError(f"{self} has no parameter.")

    def includes(self, other: "Family") -> bool:
        """Say whether another is this family, perhaps at a value of its unknown parameter."""
        if self.unknown_parameter and other.parameter and other.parameter.value:
            return repr(self.at(other.parameter.value)) == repr(other)
        return repr(self) == repr(other)

    def estimate(self, eta: np.ndarray, response: Response) -> float:
        """Return the value of the `parameter` that minimises the loss at ``eta``.

        If the loss still falls at ``highest``, return infinity where that limit is a model too, as
        the Poisson is. Otherwise return ``highest``, and a mode there is refused.
        """
        raise NotImplementedError(f"{self} has no parameter.")

    def parameter_prior(self) -> Any:
        """Return the default prior of the `parameter`, as a PyMC ``.dist()``."""
        raise NotImplementedError(f"{self} has no parameter.")

    # Whether a mode exists, and how sure it is

    def improving_side(self, response: Response) -> np.ndarray:
        """Return 1 or -1 for rows that fit ever better as ``eta`` rises or falls; 0 for others."""
        return np.zeros(len(response.y))

    def contrasts(self, response: Response) -> Contrasts:
        """Return the margins, which say along which directions data can be separated."""
        side = self.improving_side(response)
        rows = np.arange(len(side) + 1)
        diagonal = sparse.csr_array((np.where(side == 0, 1.0, side), rows[:-1], rows))
        return Contrasts(diagonal, side == 0, response.mass)

    def log_tails(self, margins: np.ndarray, response: Response) -> tuple[np.ndarray, np.ndarray]:
        """Return the log of the loss that each margin leaves when it is large, and its slope."""
        return -margins, np.full(len(margins), -1.0)

    def is_representable(self, eta: np.ndarray, response: Response) -> bool:
        """Say whether floating point still gives every observed event a chance."""
        return True

    def sandwich(
        self, matrix: Matrix, response: Response, refit: Callable[["Family"], np.ndarray]
    ) -> Sandwich | None:
        """Return what stands in for the Hessian where that is useless, and otherwise None.

        ``refit`` gives the ``eta`` of the unpenalised estimate under another family.
        """
        return None

    def misfit(self, eta: np.ndarray, response: Response, df: float) -> str | None:
        """Say how the data plainly contradict the family, given a fit that used ``df``."""
        return None

    # Folds and scores

    def events(self, response: Response) -> np.ndarray:
        """Mark the rows that must be spread over the folds, so that none is left without any."""
        return response.status > 0

    def single_observations(self, response: Response) -> tuple[np.ndarray, Response, np.ndarray]:
        """Return the row of each kind of observation, its response, and how many the row holds."""
        return np.arange(len(response.y)), response, np.ones(len(response.y))

    def adds_up_events(self, response: Response) -> bool:
        """Say whether a row sums independent events, which can be dealt in the row's place."""
        return False

    def score(self, eta: np.ndarray, response: Response) -> float:
        """Return what cross-validation adds up over the held-out rows."""
        return self.deviance(eta, response)

    def criterion_fit(self, loss: np.ndarray, n: float, sigma: float | None) -> np.ndarray:
        """Return minus twice the log-likelihood for AIC and BIC, up to a constant."""
        return 2 * loss

    def bic_size(self, response: Response, n: float) -> float:
        """Return the sample size whose log BIC charges for a degree of freedom."""
        return n

    # The posterior. Its ``parameter`` is sigma, the family's own, or else the working scales. Use
    # that argument, since the family's field may be None. For many draws, its last axis is 1 long.

    @abstractmethod
    def likelihood(self, eta: Any, parameter: Any, response: Response) -> Any:
        """Return the PyMC ``.dist()`` of `observed`, before weights, from tensors."""

    @abstractmethod
    def draw(
        self,
        mean: np.ndarray,
        parameter: Any,
        trials: np.ndarray,
        exposure: np.ndarray | None,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return a response for each mean, with rows last. Only rates have an ``exposure``."""

    def observed(self, response: Response) -> np.ndarray:
        """Return what the likelihood observes."""
        return response.y

    def log_likelihoods(self, eta: np.ndarray, parameter: Any, response: Response) -> np.ndarray:
        """Return the weighted log of `likelihood` for many draws, with rows on the last axis."""
        return -response.weights * self.losses(eta, response)

    def working_scales(
        self, matrix: Matrix, response: Response, find_mode: Callable[[], np.ndarray]
    ) -> np.ndarray | None:
        """Return what must divide each row's loss to make it a likelihood, or None if nothing.

        ``find_mode`` gives the ``eta`` of the regression's mode.
        """
        return None

    def working_model(
        self, eta: np.ndarray, response: Response, squared_scales: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights and residuals of the least squares problem that is like the loss.

        These are the working weights and residuals of iteratively reweighted least squares. They
        only guide the sampler, so rough ones cost speed and never accuracy.
        """
        gradient = self.derivatives(eta, response)[0]
        weights = self.curvatures(eta, response)
        average = weights.sum() / response.mass.sum()
        weights = np.maximum(weights, LEAST_WEIGHT_SHARE * average * response.mass + LEAST_WEIGHT)
        return weights, -gradient / weights

    def smooth_stand_in(self) -> "Family":
        """Return a family with a smooth loss whose coefficients are about as large."""
        return self

    def compiled(self, response: Response) -> CompiledLikelihood | None:
        """Return this family's term for the compiled samplers.

        With None, PyMC samples the posterior and `select` refuses the family. PyMC also samples
        the posterior if the family has an unknown parameter.
        """
        return None


class IdentityLink(Family):
    """A family that predicts ``eta`` itself."""

    in_response_units = True

    @override
    def mean(self, eta: np.ndarray) -> np.ndarray:
        return eta

    @override
    def link(self, mean: np.ndarray) -> np.ndarray:
        return mean


class LogLink(Family):
    """A family that predicts ``exp(eta)``."""

    @property
    @override
    def gives_ratios(self) -> bool:
        return True

    @override
    def mean(self, eta: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return np.exp(eta)

    @override
    def link(self, mean: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(np.maximum(mean, 0))


class CountsEvents(Family):
    """A family whose response counts events, and whose mean is 0 where none can occur."""

    @override
    def events(self, response: Response) -> np.ndarray:
        return response.y > 0

    @override
    def is_representable(self, eta: np.ndarray, response: Response) -> bool:
        return bool(self.mean(eta)[self.events(response)].all())

    @override
    def observed(self, response: Response) -> np.ndarray:
        return response.y if response.rates else response.y.astype(int)


class LogLinearCounts(CountsEvents, LogLink):
    """Counts without an upper limit, whose mean is ``exp(eta)``."""

    @override
    def read(self, y: pd.Series, extras: dict[str, pd.Series]) -> Response:
        response = super().read(y, extras)
        offsets = response.offset[self.events(response) & (response.weights > 0)]
        if len(offsets) and np.ptp(offsets) > WIDEST_OFFSET:
            raise ValueError(
                f"The offset runs from {offsets.min():g} to {offsets.max():g}, but it is added to "
                "the log of the mean. For an exposure, pass offset=log(exposure)."
            )
        return response

    @override
    def check(self, response: Response, free_intercept: bool) -> None:
        if free_intercept and not response.weights @ response.y:
            raise NoModeError(
                "The counts are all zero, so the intercept has no finite estimate. "
                "Bound it with a rule on 'Intercept', or call sample()."
            )

    @override
    def level(self, response: Response) -> float:
        log_exposure = special.logsumexp(response.offset, b=response.weights)
        events = response.weights @ response.y or 0.5
        return float(np.log(events) - log_exposure)

    @override
    def improving_side(self, response: Response) -> np.ndarray:
        return np.where(response.y == 0, -1.0, 0.0)
