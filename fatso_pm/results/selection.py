"""Which terms matter, and how sure that is, as users read it."""

from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fatso_pm.constraints.labels import INTERCEPT
from fatso_pm.design.grouping import Grouping
from fatso_pm.errors import listing
from fatso_pm.problem import Problem
from fatso_pm.results.settling import Draws, standard_errors, terms_of

if TYPE_CHECKING:
    from xarray import DataTree

SHOWN_TERMS = 20
MEANS_AT_ONCE = 10**7  # draws times rows, in one piece of a prediction


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The posterior in which each term may be exactly zero, from `Regression.select`.

    Attributes
    ----------
    rate : float
        The expected share of false or wrongly signed terms that `selected` keeps within.
    problem, draws, kept_by
        The records that the properties read. They are internal, and may change.

    Examples
    --------
    >>> import fatso_pm as fp
    >>> found = fp.Regression.from_estimate([8, 0.1, -0.2], np.eye(3)).select(random_seed=0)
    >>> found.selected, bool(found.inclusion["x1"] < 0.3)
    (['x0'], True)
    """

    problem: Problem
    draws: Draws
    rate: float
    kept_by: dict[int, str]

    @cached_property
    def _terms(self) -> Grouping:
        return terms_of(self.problem)

    @cached_property
    def idata(self) -> "DataTree":
        """The draws, laid out as those of `Regression.sample`. Its ``beta`` has exact zeros."""
        from fatso_pm.results.trees import selection_tree  # xarray is slow to import

        return selection_tree(self.problem, self.draws)

    @cached_property
    def _present(self) -> np.ndarray:
        return self._terms.present(self.draws.beta)

    @property
    def inclusion(self) -> pd.Series:
        """Each term's posterior probability of not being zero.

        A main effect is not zero in a model that has its interaction.
        """
        return pd.Series(self._present.mean((0, 1)), self._terms.names, name="inclusion")

    @property
    def kept(self) -> dict[str, str]:
        """The terms that are in every model whatever the data say, each with the reason."""
        terms, problem = self._terms, self.problem
        unpenalised = terms.of_column[~problem.penalised[: problem.p]].tolist()
        reasons = dict.fromkeys(unpenalised, "unpenalised")
        reasons |= {int(terms.of_column[j]): rules for j, rules in self.kept_by.items()}
        for interaction in [term for term in reasons if term in terms.contains]:
            for term in terms.contains[interaction]:
                reasons.setdefault(term, f"part of {terms.names[interaction]}")
        ever = self._present.any((0, 1))  # a rule can also fix a term at zero
        return {terms.names[term]: reasons[term] for term in sorted(reasons) if ever[term]}

    @cached_property
    def _has_sign(self) -> np.ndarray:
        """Mark the terms of one column, unless an interaction makes their sign arbitrary."""
        has_sign = np.bincount(self._terms.of_column, minlength=len(self._terms.names)) == 1
        for terms in self._terms.contains.values():
            has_sign[terms] = False
        return has_sign

    @cached_property
    def _chance_false(self) -> np.ndarray:
        """Each term's probability of being zero, or of having its less likely sign."""
        beta, of_column = self.draws.beta, self._terms.of_column
        right = self._present.mean((0, 1))
        likelier_sign = np.maximum((beta > 0).mean((0, 1)), (beta < 0).mean((0, 1)))
        signed = self._has_sign[of_column]
        right[of_column[signed]] = likelier_sign[signed]
        return 1 - right

    @property
    def selected(self) -> list[str]:
        """The most terms whose expected share of false or wrongly signed ones is within `rate`.

        They come in the model's order, with those that are `kept`, which do not count in the share.
        """
        names, chance_false, kept = self._terms.names, self._chance_false, self.kept
        chosen = np.array([name in kept for name in names])
        # A term that is never in is not selected, however much room the sure ones leave.
        order = np.array([g for g in np.argsort(chance_false, kind="stable") if not chosen[g]], int)
        shares = np.cumsum(chance_false[order]) / np.arange(1, len(order) + 1)
        chosen[order[(shares <= self.rate) & (chance_false[order] < 1)]] = True
        return [names[g] for g in np.flatnonzero(chosen)]

    @property
    def selected_terms(self) -> list[str]:
        """The same as `selected`, under the name that a `Fit` has for its terms."""
        return self.selected

    @property
    def coef(self) -> pd.Series:
        """The posterior means, averaged over models and so not zero, without the intercept."""
        return pd.Series(self.draws.beta.mean((0, 1)), self.problem.names, name="coef")

    @property
    def intercept(self) -> float:
        """The intercept's posterior mean, or 0.0 if the model has none."""
        return float(np.mean(self.draws.scalars.get(INTERCEPT, 0.0)))

    def predict(self, data: Any = None, *, offset: Any = None, kind: str = "mean") -> np.ndarray:
        """Return the mean response at new rows or at the training rows, averaged over the draws.

        Parameters
        ----------
        data, offset, kind
            As in `Fit.predict`.

        Returns
        -------
        ndarray of shape (rows,)
            On the scale of `Fit.predict`. For intervals, pass `idata` to `Regression.predict`.

        Raises
        ------
        ValueError
            As `Fit.predict` does.
        """
        problem, b = self.problem, self.draws.beta
        if problem.matrix.intercept:
            b = np.dstack([b, self.draws.scalars[INTERCEPT]])
        b, (X, offset) = b.reshape(-1, problem.size), problem.rows_to_predict(data, offset)
        pieces = np.array_split(b, min(len(b), 1 + len(b) * X.shape[0] // MEANS_AT_ONCE))
        sums = [problem.predict(piece, X, offset, kind).sum(0) for piece in pieces]
        return np.sum(sums, 0) / len(b)

    def summary(self) -> pd.DataFrame:
        """Return a row for each term, from the surest down.

        Returns
        -------
        DataFrame
            ``inclusion``, with its Monte Carlo error ``mcse``; ``chance_false``, the probability
            of being zero or of the other sign; and ``selected``. A term of one column has its
            ``coef`` and ``sd``, averaged over models. If some terms are always in, ``kept`` says
            why.
        """
        terms, beta = self._terms, self.draws.beta
        table = self.inclusion.to_frame()
        table["mcse"] = standard_errors(self._present)
        table["chance_false"] = self._chance_false
        table["selected"] = table.index.isin(self.selected)
        alone = np.bincount(terms.of_column)[terms.of_column] == 1
        names = table.index[terms.of_column[alone]]
        table["coef"] = pd.Series(beta.mean((0, 1))[alone], names)
        table["sd"] = pd.Series(beta.std((0, 1))[alone], names)
        if kept := self.kept:
            table["kept"] = [kept.get(name, "") for name in table.index]
        return table.sort_values("chance_false", kind="stable")

    def plot(self, ax: Any = None, *, most: int = 30) -> Any:
        """Draw the inclusion probabilities, and mark the selected terms.

        Parameters
        ----------
        ax : matplotlib Axes, optional
            Where to draw; by default a new figure.
        most : int
            How many terms to show, from the likeliest.

        Returns
        -------
        matplotlib Axes
        """
        from fatso_pm.results.figures import draw_inclusion  # matplotlib is slow to import

        return draw_inclusion(ax, self.inclusion, self.selected, list(self.kept), self.rate, most)

    def _facts(self) -> list[str]:
        problem, (chains, draws, _) = self.problem, self.draws.beta.shape
        lines = [
            f"Selection for {problem.response_name}, {problem.family}, from {chains} chains of "
            f"{draws} draws",
            f"Selected {len(self.selected)} of {len(self._terms.names)} terms at the rate "
            f"{self.rate:g}; a model has {self._present.sum(-1).mean():.3g} on average",
        ]
        if problem.response.event is not None:
            lines.append(f"Event: {problem.response.event}")
        if kept := self.kept:
            lines.append(f"In every model, and so not tested: {listing(kept)}")
        if (hidden := len(self._terms.names) - len(self._table())) > 0:
            lines.append(f"summary() has {hidden} more terms")
        return lines

    def _table(self) -> pd.DataFrame:
        return self.summary().head(SHOWN_TERMS)

    def __repr__(self) -> str:
        table = self._table().to_string(float_format="{:.3g}".format, na_rep="")
        return "\n".join([*self._facts(), table])

    def _repr_html_(self) -> str:
        table = self._table().to_html(float_format="{:.3g}".format, na_rep="")
        return f"<div><p>{'<br>'.join(map(escape, self._facts()))}</p>{table}</div>"
