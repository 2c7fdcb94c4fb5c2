"""`Regression.select`: the posterior in which each term may be exactly zero."""
