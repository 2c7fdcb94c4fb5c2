"""The losses and penalties, written again from their definitions."""

import cvxpy as cp
import numpy as np
from scipy import special

LARGEST_EXPONENT = 700


def _cox(data, eta, rows):
    time, weights = data.y[rows], data.weights[rows]
    deaths = data.event[rows] * weights
    value, gradient, hessian = -deaths @ eta, -deaths, np.zeros((len(time),) * 2)
    for moment in np.unique(time[deaths > 0]):
        failing, at_risk = (time == moment) & (deaths > 0), time >= moment
        count, top = round(deaths[failing].sum()), eta[at_risk].max()
        risks = weights * np.exp(np.minimum(eta - top, 0)) * at_risk
        for rank in range(count):
            left = risks * (1 - failing * rank / count) if data.ties == "efron" else risks
            shares = left / left.sum()
            value += np.log(left.sum()) + top
            gradient = gradient + shares
            hessian += np.diag(shares) - np.outer(shares, shares)
    return value, gradient, hessian


def _log_chances(link, eta):
    """Return the log probability, its slope and minus its curvature, for success and failure."""
    if link == "logit":
        mean = special.expit(eta)
        bend = mean * (1 - mean)
        return (special.log_expit(eta), 1 - mean, bend), (special.log_expit(-eta), -mean, bend)
    if link == "probit":
        good, bad = special.log_ndtr(eta), special.log_ndtr(-eta)
        density = -(eta**2) / 2 - np.log(2 * np.pi) / 2
        up, down = np.exp(density - good), -np.exp(density - bad)
        return (good, up, up * (up + eta)), (bad, down, down * (down + eta))
    if link == "cloglog":
        rate = np.exp(np.minimum(eta, LARGEST_EXPONENT))
        capped = np.minimum(rate, LARGEST_EXPONENT)
        up = 1 / special.exprel(capped)
        good = np.where(eta < -LARGEST_EXPONENT, eta, np.log(-np.expm1(-rate)))
        return (good, up, up * (up + capped - 1)), (-rate, -rate, rate)
    eta = np.minimum(eta, 0)
    odds = 1 / np.expm1(-eta)
    return (np.log(-np.expm1(eta)), -odds, odds * (1 + odds)), (eta, 1.0, 0.0)


def loss(data, eta):
    """Return the loss and, if it is smooth but not quadratic, its gradient and Hessian in eta.

    The derivatives leave out the rows that have no weight.
    """
    rows = data.weights > 0
    y, weights, trials, eta = data.y[rows], data.weights[rows], data.trials[rows], eta[rows]
    if data.kind == "gaussian":
        return weights @ (y - eta) ** 2 / 2, None, None
    if data.kind == "quantile":
        return weights @ ((y - eta) * (data.quantile - (y < eta))), None, None
    if data.kind == "cox":
        return _cox(data, eta, rows)
    if data.kind == "poisson":
        mean = np.exp(eta)
        # Where the mean underflows, its log is still known.
        losses = np.where(mean > 1e-300, special.kl_div(y, mean), special.xlogy(y, y) - y - y * eta)
        return weights @ losses, weights * (mean - y), np.diag(weights * mean)
    log, slope, bend = (
        weights * (np.where(y > 0, y * good, 0) + np.where(trials > y, (trials - y) * bad, 0))
        for good, bad in zip(*_log_chances(data.kind, eta), strict=True)
    )
    return -log.sum(), -slope, np.diag(np.maximum(bend, 0))


def penalty(case, slopes, unit=1.0):
    """Return the penalty at ``unit * slopes`` as a cvxpy expression, and the constraints it needs.

    For an array, the expression's ``value`` is the answer.
    """
    u, count, needs = cp.multiply(case.factors, slopes), np.count_nonzero(case.factors), []
    if case.groups:
        pairs = zip(case.group_roots(), case.groups, strict=True)
        lengths = cp.hstack([cp.norm(root @ slopes[group]) for root, group in pairs])
        u, count = lengths, len(case.groups)
        if not lengths.is_constant():
            u = cp.Variable(count)
            needs = [u >= lengths]
        if case.penalty == "lasso":
            return unit * cp.sum(u), needs
    weighted = u if case.groups else cp.multiply(case.lasso_weights, u)
    size, square = unit * cp.norm1(weighted), unit**2 * cp.sum_squares(u)
    match case.penalty:
        case "ridge":
            return square / 2, []
        case "elastic_net":
            return case.l1_ratio * size + (1 - case.l1_ratio) * square / 2, []
        case "fused":
            return case.l1_ratio * size + (1 - case.l1_ratio) * unit * cp.norm1(cp.diff(slopes)), []
        case "fatso":
            total, ratio = cp.norm1(u), case.ratio
            if not u.is_constant():
                total = cp.Variable()
                needs.append(total >= cp.norm1(u))
            norm = (total + cp.norm(cp.hstack([total, np.sqrt(ratio**2 - 1) * u]))) / (ratio + 1)
            weight = 2 * (ratio**2 - 1 + count) / (ratio - 1) ** 2
            return unit**2 * weight * cp.square(cp.pos(norm)) / 2, needs
    return size, []
