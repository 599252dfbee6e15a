"""Label windows with a model, and fit one.

Using a model needs NumPy alone, so `classify` starts quickly: a `model` is a classifier from `scorers`, the `novelty`
check and a list of `rules`, kept in a `model_file`. Fitting needs scikit-learn: `recipes` combine the `estimators`.
"""
