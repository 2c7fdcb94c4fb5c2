"""Describe a regression to the sampler of `fatso_pm.samplers.zeros`, and start its chains."""

from typing import Any

import numpy as np
from scipy import sparse

from fatso_pm.constraints.feasibility import require_point
from fatso_pm.constraints.sets import ConstraintSet
from fatso_pm.errors import listing
from fatso_pm.geometry.groups import contours
from fatso_pm.linalg import TINY
from fatso_pm.posterior.hyperpriors import REACH, Hyperpriors
from fatso_pm.posterior.pilot import expected_spread, usual_strength
from fatso_pm.posterior.selection import tables
from fatso_pm.posterior.selection.coordinates import make_coordinates
from fatso_pm.posterior.shrinkage import Shrinkage
from fatso_pm.priors.compiled import PriorTerm
from fatso_pm.problem import Problem
from fatso_pm.samplers.likelihoods import Observed, risk_factors
from fatso_pm.samplers.records import Packed, pack
from fatso_pm.samplers.zeros.target import Model, State, Table, Terms, Walls

MAX_ENTRIES = 10**8  # of the columns, which are dense here: 800 MB
MAX_COLUMNS = 20_000  # with the default draws, as much again
KNOWN_NORMALISERS = 2**14
LARGEST_KEY = 2**46  # leaves room to add up the keys of all terms
FIRST_STEP = 0.5
COLUMNS_AT_ONCE = 500
# Copies of a column get no more of the joint moves than a pair that leaves this share unexplained.
LEAST_UNEXPLAINED = 1e-3
# Every sweep tries one if a pair inflates a variance by this much, and at least this share do.
COLLINEAR, LEAST_JOINT_SHARE = 10.0, 0.1
# A chain that starts from the pilot fit is moved by this share towards the inside of the rules.
INWARDS = 0.01


def _require_supported(problem: Problem) -> None:
    prior, family = problem.prior, problem.family
    if prior.compiled is not PriorTerm.FATSO:
        raise ValueError(f"select() puts a point mass on priors.fatso(); the prior is {prior}.")
    if prior.k in (0, np.inf):
        raise ValueError(f"select() cannot weigh models at k={prior.k:g}. Leave the strength out.")
    if family.kink_slopes or family.ceiling is not None or not family.compiled(problem.response):
        raise ValueError(
            f"select() does not support the family {family}. It takes the Gaussian, the binomial "
            "with a logit, probit or cloglog link, the Poisson, the negative binomial and Cox."
        )
    if problem.rules.curved:
        curved = listing(rule.label for rule in problem.rules.curved)
        raise ValueError(f"select() supports only linear rules, and not {curved}. Use sample().")
    rows = len(problem.response.y)
    if problem.p > MAX_COLUMNS or rows * problem.p > MAX_ENTRIES:
        raise ValueError(
            f"select() is limited to {MAX_COLUMNS:,} columns, and {MAX_ENTRIES:,} values in all; "
            f"these data have {rows:,} rows of {problem.p:,}. Screen the columns, or use tune()."
        )


def _rules(hyper: Hyperpriors) -> ConstraintSet:
    """Return the user's rules, and the supports of the priors that they gave for slopes."""
    problem = hyper.problem
    # A rule on the intercept ties every term, so its own prior is left to reject what is outside.
    slopes = {j: dist for j, dist in hyper.coefficients.items() if j < problem.p}
    if not slopes:
        return problem.rules
    from fatso_pm.posterior.given import supports  # PyMC is slow to import

    rules = problem.rules & supports(problem, slopes)
    require_point(rules)
    return rules


class Setup:
    """The model in the sampler's coordinates, which `adapt` suits to the posterior in warm-up.

    Attributes
    ----------
    to_x
        The current map from those coordinates to the standardised coefficients.
    columns, offset, observed
        As in `Model` and `State`. ``columns`` has a row for each coordinate.
    """

    def __init__(self, hyper: Hyperpriors) -> None:
        self.hyper = hyper
        self.problem = problem = hyper.problem
        _require_supported(problem)
        hyper.require_observations()
        self.coordinates = make_coordinates(problem, _rules(hyper), expected_spread(problem))
        self.to_x = self.coordinates.to_x
        self._read_scalars()
        columns, offset = self._read_data()
        prior_rows, prior_offset = self._read_priors()
        self.columns = np.c_[columns.T, (prior_rows @ self.to_x).toarray().T].copy("C")
        self.offset = np.r_[offset, prior_offset]
        self.terms = self._terms()
        self.partners: tuple[np.ndarray, np.ndarray] | None = None

    def _positive(self, name: str, least: float, most: float) -> tuple[Table, float]:
        if name in self.hyper.parameters:
            return tables.of_positive(self.hyper.parameters[name], name)
        return tables.half_normals(least, most), most / 2

    def _read_scalars(self) -> None:
        """Set the priors of sigma, the scale and the family's parameter, and their first values."""
        problem, hyper = self.problem, self.hyper
        self.sigma_prior = self.scale_prior = self.parameter_prior = Table()
        self.sigma, self.scale_per_sigma = problem.sigma or 1.0, 0.0
        if problem.has_unknown_sigma:
            scale = hyper.sigma_scale
            self.sigma_prior, self.sigma = self._positive("sigma", scale, scale)
        if problem.prior.learned:
            # Where the pilot asks for a far larger scale, that is allowed but not imposed. Small
            # terms drop out here, so they cannot outvote a huge one; and the pilot may overfit.
            usual = usual_strength(problem)
            widest = max(usual, REACH * hyper.strength_floor)
            self.scale_prior, self.scale = self._positive("strength", usual, widest)
        else:
            self.scale = float(Shrinkage(problem, 1.0).given_scale(self.sigma))
            if problem.prior.k:
                self.scale_per_sigma = self.scale / self.sigma
        self.parameter = None
        if unknown := problem.family.unknown_parameter:
            dist = hyper.parameters.get(unknown.name)
            dist = problem.family.parameter_prior() if dist is None else dist
            self.parameter_prior, self.parameter = tables.of_positive(dist, unknown.name)

    def _read_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the data's rows and their offset. A Gaussian's are reduced if that is shorter."""
        problem, response = self.problem, self.problem.response
        compiled = problem.family.compiled(response)
        assert compiled is not None
        columns = problem.matrix.columns() @ self.to_x
        y, weights = problem.family.observed(response), response.weights
        offset = response.offset + problem.scaling.level
        if problem.family.has_sigma and len(y) > columns.shape[1] + 1:
            triangle = np.linalg.qr(np.c_[columns, y - offset] * np.sqrt(weights[:, None]), "r")
            columns, y = triangle[:, :-1], triangle[:, -1]
            offset, weights = np.zeros(len(y)), np.ones(len(y))
        parameter, risks = self.parameter or compiled.parameter, risk_factors(compiled.risk_sets)
        self.observed = Observed(
            compiled.term, y, weights, response.trials, problem.n, parameter, risks
        )
        return columns, offset

    def _read_priors(self) -> tuple[sparse.csr_array, np.ndarray]:
        """Return for each unpenalised coefficient the row on ``x`` that its prior applies to."""
        problem, hyper = self.problem, self.hyper
        places = np.flatnonzero(~problem.penalised).tolist()
        rows, constants = problem.scaling.coefficient_rows(places)
        centres, widths = hyper.coefficient_locations[places], hyper.coefficient_scales[places]
        self.tables = [Table() for _ in places]
        for i, j in enumerate(places):
            if j in hyper.coefficients:
                given = tables.of_coefficient(hyper.coefficients[j], widths[i])
                self.tables[i], centres[i], widths[i] = given
        if problem.matrix.intercept and problem.p not in hyper.coefficients:
            # The intercept's default prior is on the fit at the columns' means.
            at_means = sparse.eye_array(1, problem.size, k=problem.p)
            rows = sparse.vstack([rows[:-1], at_means], format="csr")
        return sparse.diags_array(1 / widths) @ rows, (constants - centres) / widths

    def _terms(self) -> Terms:
        coordinates, dimensions = self.coordinates, self.coordinates.dimensions
        ratio = self.problem.prior.penalty_weights(self.problem.n_sizes).ratio
        sizes, kind = np.unique(dimensions, return_inverse=True)
        base, by_size = contours(sizes, int(dimensions.sum()), ratio)
        of_coordinate = np.full(len(coordinates.start), -1)
        of_coordinate[: dimensions.sum()] = np.repeat(np.arange(len(dimensions)), dimensions)
        return Terms(
            optional=coordinates.optional,
            starts=coordinates.starts,
            of_coordinate=of_coordinate,
            kind=kind,
            kind_keys=np.random.default_rng(0).integers(LARGEST_KEY, size=len(sizes)) | 1,
            ratio=ratio,
            base=base.view(float),
            by_size=by_size.view(float),
            lost_dimensions=coordinates.lost_dimensions,
        )

    def _first_theta(self, from_pilot: bool) -> np.ndarray:
        """Return the model with only what must be in, or else nearly the pilot fit."""
        problem, coordinates = self.problem, self.coordinates
        theta, end = coordinates.start.copy(), coordinates.starts[coordinates.optional]
        theta[:end] = 0.0
        if from_pilot and self.hyper.pilot is not None:
            inside = np.r_[coordinates.start[:end] * self.scale / len(theta), theta[end:]]
            near = (1 - INWARDS) * (coordinates.from_x @ self.hyper.pilot) + INWARDS * inside
            # The pilot knows the user's rules, but not the supports of their priors.
            theta = near if coordinates.rules.contains(near) else theta
        if problem.p in self.hyper.coefficients:
            knots = self.tables[-1].knots
            row = self.offset[-1] + theta @ self.columns[:, -1]
            if not knots[0] < row < knots[-1] and not coordinates.rules.involved[-1]:
                theta[-1] -= row / self.columns[-1, -1]
        return theta

    def start(self, from_pilot: bool) -> State:
        """Return the first state of a chain. Its arrays are its own, and stay in use."""
        theta, rows = self._first_theta(from_pilot), len(self.offset)
        of_coordinate, optional = self.terms.of_coordinate, self.coordinates.optional
        included = (np.arange(len(self.terms.kind)) >= optional).astype(np.int64)
        included[of_coordinate[(theta != 0) & (of_coordinate >= 0)]] = 1
        return State(
            observed=self.observed,
            theta=theta,
            included=included,
            direction=self.coordinates.start.copy(),
            sigma=self.sigma,
            scale=self.scale,
            eta=self.offset + theta @ self.columns,
            slope=np.zeros(rows),
            trial_eta=np.zeros(rows),
            trial_slope=np.zeros(rows),
            mean=np.zeros(len(theta)),
            precision=np.zeros(len(theta)),
            counts=np.zeros(len(self.terms.kind_keys), np.int64),
            known_keys=np.zeros(KNOWN_NORMALISERS, np.int64),
            known_normalisers=np.zeros(KNOWN_NORMALISERS),
            step=FIRST_STEP,
        )

    def _curvatures(self, states: list[State], parameter: float) -> np.ndarray:
        """Return the curvature in each of the data's rows, averaged over the chains."""
        response, family = self.problem.response, self.problem.family
        if family.has_sigma:
            return self.observed.weights
        family = family.at(parameter) if family.unknown_parameter else family
        etas = (state.eta[: len(response.y)] for state in states)
        return np.mean([family.working_model(eta, response, np.ones(1))[0] for eta in etas], 0)

    def _shear(self, weights: np.ndarray, thetas: list[np.ndarray]) -> None:
        """Take out of each column what the unpenalised ones explain, so that it can enter alone."""
        first, n = self.coordinates.starts[-1], len(self.observed.y)
        # Without an intercept, the level of each stratum is free and costs nothing.
        if (stratum := self.problem.response.stratum) is not None:
            means = self.problem.response.stratum_means(weights[:n]) @ self.columns[:, :n].T
            self.columns[:, :n] -= means[stratum].T
        elif not self.problem.family.has_intercept:
            self.columns[:, :n] -= np.average(self.columns[:, :n], 1, weights[:n])[:, None]
        free = first + np.flatnonzero(~self.coordinates.rules.involved[first:])
        weighted = self.columns[free] * weights
        explained = np.linalg.solve(weighted @ self.columns[free].T, weighted @ self.columns.T)
        explained[:, free] = 0.0
        self.columns -= explained.T @ self.columns[free]
        self.to_x = self.to_x - self.to_x[:, free] @ sparse.csr_array(explained)
        for theta in thetas:
            theta[free] += explained @ theta

    def _rotate(self, weights: np.ndarray, thetas: list[np.ndarray]) -> None:
        """Turn the coordinates of each term without rules, so that the data see them one by one."""
        coordinates, starts = self.coordinates, self.coordinates.starts
        turns: list[Any] = []
        done = 0
        can_turn = coordinates.dimensions[: coordinates.optional] > 1
        for g in np.flatnonzero(can_turn & (np.diff(coordinates.rule_starts) == 0)):
            own = slice(starts[g], starts[g + 1])
            _, axes = np.linalg.eigh(self.columns[own] * weights @ self.columns[own].T)
            self.columns[own] = axes.T @ self.columns[own]
            for theta in thetas:
                theta[own] = theta[own] @ axes
            turns += [sparse.eye_array(own.start - done), axes]
            done = own.stop
        if turns:
            turns.append(sparse.eye_array(len(self.columns) - done))
            self.to_x = self.to_x @ sparse.block_diag(turns, format="csc")

    def _partners(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the model's ``partners`` and ``joint_chances``, from the columns' correlations."""
        coordinates, term = self.coordinates, self.terms.of_coordinate
        partners, strongest = np.arange(coordinates.optional), np.zeros(coordinates.optional)
        free = np.flatnonzero(np.isin(term, partners[np.diff(coordinates.rule_starts) == 0]))
        unit = self.columns[free] * np.sqrt(weights)
        unit /= np.linalg.norm(unit, axis=1, keepdims=True) + TINY
        for start in range(0, len(free), COLUMNS_AT_ONCE):
            some = slice(start, start + COLUMNS_AT_ONCE)
            squares = (unit[some] @ unit.T) ** 2 * (term[free[some], None] != term[free])
            for j, row in zip(free[some], squares, strict=True):
                if row.max() > strongest[term[j]]:
                    partners[term[j]], strongest[term[j]] = term[free[row.argmax()]], row.max()
        inflation = strongest / np.maximum(1 - strongest, LEAST_UNEXPLAINED)
        share_of_sweeps = np.clip(inflation.max(initial=0) / COLLINEAR, LEAST_JOINT_SHARE, 1)
        return partners, share_of_sweeps * np.cumsum(inflation) / (inflation.sum() + TINY)

    def _walls(self) -> Walls:
        """Return the rules, and the ends of a prior that the user gave for the intercept."""
        rules = own = self.coordinates.rules
        if self.problem.p in self.hyper.coefficients:
            lower, upper = self.tables[-1].knots[[0, -1]] - self.offset[-1]
            rules &= ConstraintSet.between(self.columns[None, :, -1], lower, upper, [""], "")
        A, starts = rules.A, self.coordinates.rule_starts
        return Walls(A.indptr, A.indices, A.data, rules.b, rules.equal, own.involved, starts)

    def adapt(self, states: list[State], sigma: float, parameter: float) -> Packed:
        """Suit the coordinates to the chains, rewrite their states, and return the model."""
        curvatures, ones = self._curvatures(states, parameter), np.ones(len(self.tables))
        thetas = [state.theta for state in states]
        self._shear(np.r_[curvatures / sigma**2, ones], thetas)
        self._rotate(np.r_[curvatures / sigma**2, ones], thetas)
        of_data, of_priors = np.split(self.columns, [len(curvatures)], axis=1)
        if self.partners is None:
            self.partners = self._partners(np.r_[curvatures / sigma**2, ones])
        partners, joint_chances = self.partners
        model = Model(
            columns=self.columns,
            offset=self.offset,
            weights=np.r_[curvatures, ones],
            of_data=np.einsum("ji,ji,i->j", of_data, of_data, curvatures),
            of_priors=(of_priors**2).sum(1),
            partners=partners,
            joint_chances=joint_chances,
            terms=self.terms,
            walls=self._walls(),
            priors=Table(*map(np.concatenate, zip(Table(), *self.tables, strict=True))),
            prior_starts=np.cumsum([0, *(len(table.knots) for table in self.tables)]),
            sigma=self.sigma_prior,
            scale=self.scale_prior,
            parameter=self.parameter_prior,
            scale_per_sigma=self.scale_per_sigma,
        )
        return pack(model)
