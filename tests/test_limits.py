"""A size limit refuses before the work that it is there to prevent."""

import numpy as np
import pymc as pm
import pytest
from scipy.spatial import ConvexHull

import fatso_pm as fp
from fatso_pm import constraints as c
from fatso_pm import priors
from fatso_pm.solvers.polyhedral import Program
from fatso_pm.solvers.quadratic import DataQuadratic
from fatso_pm.transforms import facets, hull


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def forbid(monkeypatch, owner, name):
    def fail(*arguments, **options):
        raise AssertionError(f"{name} ran before the refusal.")

    monkeypatch.setattr(owner, name, fail)


def tangents(m, d, shape):
    """Return ``m`` planes that touch a smooth convex body, so that each is a face."""
    A = noise(m, d)
    if shape == "cone":
        return np.c_[A[:, 1:], -np.linalg.norm(A[:, 1:], axis=1)], np.zeros(m)
    if shape == "rounded cube":
        return A, np.linalg.norm(A, 1.5, axis=1)
    upper = np.linalg.norm(A, axis=1)
    if shape == "remote ellipsoid":
        A = A @ (noise(d, d, seed=1) * np.geomspace(1, 100, d))
        upper = upper + A @ np.full(d, 3.0)
    return A, upper


@pytest.mark.parametrize("shape", ["ball", "remote ellipsoid", "rounded cube", "cone"])
@pytest.mark.parametrize("d", [3, 20, 100])
def test_too_many_faces_are_refused_without_a_linear_program(monkeypatch, shape, d):
    A, upper = tangents(1500, d, shape)
    forbid(monkeypatch, facets, "linear_program")
    forbid(monkeypatch, hull, "linear_program")
    with pm.Model(), pytest.raises(ValueError, match="limited to 1,000 faces"):
        fp.Constrained("b", pm.Normal.dist(), c.linear(A, upper=upper), shape=d)


def test_a_posterior_with_an_equality_and_too_many_faces(monkeypatch):
    A, upper = tangents(1500, 20, "ball")
    rules = [c.linear(A, upper=upper), c.total(equals=0)]
    forbid(monkeypatch, facets, "linear_program")
    forbid(monkeypatch, hull, "linear_program")
    with pytest.raises(ValueError, match="limited to 1,000 faces"):
        fp.Regression.from_arrays(noise(50, 20), noise(50), constraints=rules).build_model()


@pytest.mark.parametrize("d", [2, 3, 5])
def test_redundant_rows_are_not_taken_for_faces(d):
    G = noise(150, d)
    G /= np.linalg.norm(G, axis=1, keepdims=True)
    h = np.exp(noise(150, seed=1) / 5)
    # A row is a face just when its pole is a vertex of the polar set.
    faces = np.isin(np.arange(150), ConvexHull(G / h[:, None]).vertices)
    sure = facets.sure_faces(G, h)
    assert sure.any() and faces[sure].all()
    assert (facets.irredundant(G, h) == faces).all()


def test_curved_rules_are_refused_before_adaptive_weights_are_fitted(monkeypatch):
    rule = c.positive_semidefinite([["x0", "x2"], ["x2", "x1"]])
    prior = priors.lasso(weights="adaptive")
    forbid(monkeypatch, Program, "solve")
    with pytest.raises(ValueError, match="limited to models of 500"):
        fp.Regression.from_arrays(
            noise(20, 600), noise(20), prior=prior, constraints=rule
        ).find_map()


def test_a_working_set_is_refused_before_its_gram_matrix(monkeypatch):
    options = dict(prior=priors.ridge(k=1), constraints=c.total(equals=0))
    forbid(monkeypatch, DataQuadratic, "block")
    with pytest.raises(ValueError, match="limit is 5,000"):
        fp.Regression.from_arrays(noise(20, 6000), noise(20), **options).find_map()
