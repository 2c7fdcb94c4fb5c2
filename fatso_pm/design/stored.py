"""Open the formula of a fit that version 0.1.0 pickled, as formulaic's own record."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fatso_pm.design.expressions import Expression
from fatso_pm.design.predictors import Factor, Numeric, Predictor
from fatso_pm.design.terms import terms_of


def encoder_of_release(state: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a `FormulaEncoder`, with the stored knots, means and levels."""
    spec, frame = state["spec"], pd.DataFrame(columns=state["variables"])
    predictors: dict[str, Predictor] = {}
    for symbol in spec.factors:
        if symbol.eval_method.value == "literal":
            continue
        expression = replace(Expression.parse(symbol, frame, {}), state=spec.transform_state)
        if symbol in spec.factor_contrasts:
            levels = list(spec.factor_contrasts[symbol].levels)
            predictors[symbol.expr] = Factor(expression, levels, levels, True).coded(
                spec.factor_contrasts[symbol]
            )
        else:
            predictors[symbol.expr] = Numeric(expression)
    dtypes: dict[str, Any] = dict.fromkeys(state["variables"], np.dtype(object))
    dtypes |= dict.fromkeys(state["numbers"], np.dtype(float))
    return {"terms": terms_of(spec, predictors), "dtypes": dtypes}
