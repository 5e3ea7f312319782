"""Two simulated columns with mean 0 and sd 1, for tests that apply extreme scales and shifts."""

from helpers import simulate_arrays

_RAW_X, Y, LABEL = simulate_arrays(200, 2)
X = (_RAW_X - _RAW_X.mean(axis=0)) / _RAW_X.std(axis=0)
