"""An everyday analysis: four models, with summaries, profiles, tests and predictions.

The arguments are the data's file, and how many of the models get profiles and tests.
"""

import sys

import pandas as pd

import ordjax as oj

data = pd.read_csv(sys.argv[1])
formula = "y ~ arm + x0 + x1 + region"
models = [
    oj.Cumulative(formula),
    oj.Cumulative(formula, link="probit"),
    oj.Cumulative(formula, nominal="arm"),
    oj.Cumulative(formula, scale="arm"),
]
fits = [oj.fit(model, data) for model in models]
for fit in fits:
    print(fit.summary(), fit.predict(data.head()), sep="\n")
for fit in fits[: int(sys.argv[2])]:
    print(fit.confint(method="profile"), fit.test_terms("lr"), sep="\n")
print(fits[0].check_odds())
print(oj.compare(fits[0], fits[2]), oj.compare(fits[0], fits[3]), sep="\n")
print("loglik", *(fit.loglik for fit in fits))
