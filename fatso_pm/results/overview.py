"""How a regression prints itself."""

from fatso_pm.problem import Problem

SHOWN_RULES = 10


def _rows(problem: Problem) -> str:
    if problem.rows is None:
        return "an estimate"
    text, weights = f"{len(problem.rows)} rows", problem.response.weights
    if dropped := problem.given_rows - len(problem.rows):
        text += f" ({dropped} dropped)"
    if weights.sum() != len(weights):
        text += f" that count as {weights.sum():g}"
    return text


def overview(problem: Problem, other_priors: list[str]) -> str:
    """Return the data, the family, the prior and the rules, and then the posterior's priors."""
    family, prior = f"Family: {problem.family}", f"Prior: {problem.prior}"
    if problem.response.event is not None:
        family += f", event: {problem.response.event}"
    if problem.prior.learned:
        prior += ", strength learned"
    title = f"Regression of {problem.response_name} on {problem.p} predictors"
    lines = [f"{title}, from {_rows(problem)}", family, prior]
    rules = list(dict.fromkeys(problem.rules.all_sources))
    if len(rules) > SHOWN_RULES:
        rules[SHOWN_RULES:] = ["..."]
    if rules:
        lines.append(f"Rules: {'; '.join(rules)}")
    if other_priors:
        lines += ["In the posterior:", *(f"  {line}" for line in other_priors)]
    return "\n".join(lines)
