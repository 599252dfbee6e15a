"""Classifiers, the novelty check and the model file.

Fitting needs scikit-learn. Using a fitted model needs NumPy alone, so `classify` starts quickly.
"""
