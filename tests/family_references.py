"""A user-written family, simulated responses and finite differences for the family tests."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from helpers import simulate_frame
from scipy import special

FLAT_POSITIVE = dist.ImproperUniform(dist.constraints.positive, (), ())


def beta(eta):
    """Return the response distribution of a beta regression, whose auxiliary parameter is phi."""
    phi = numpyro.sample("phi", FLAT_POSITIVE)
    mean = jax.nn.sigmoid(eta)
    return dist.Beta(mean * phi, (1 - mean) * phi)


def compute_true_eta(data):
    return 0.3 + 3 * (data.a + 5) + 0.1 * data.b + 0.3 * (data.g == "west")


def simulate_family_frame(family, row_count=300, seed=0):
    """Return a frame whose y is drawn with NumPy, independently of the family's function."""
    data = simulate_frame(row_count, seed)
    rng = np.random.default_rng(seed + 7)
    eta = compute_true_eta(data)
    mean, proportion = np.exp(eta), special.expit(eta)
    samplers = {
        "probit": lambda: 1.0 * (rng.normal(size=row_count) < eta),
        "poisson": lambda: rng.poisson(mean),
        "negative_binomial": lambda: rng.poisson(mean * rng.gamma(2, 0.5, row_count)),
        "gamma": lambda: 1e3 * rng.gamma(5, mean / 5),
        "student_t": lambda: 1e3 * (7 + eta + rng.standard_t(4, row_count)),
        beta: lambda: rng.beta(20 * proportion, 20 * (1 - proportion)),
    }
    return data.assign(y=samplers[family]())


def get_parameter_vector(fit):
    """Return the coefficients, followed by the log of each auxiliary parameter."""
    auxiliary = (np.log(value) for name, value in fit.mode.items() if name != "coef")
    return np.hstack([fit.coef, *auxiliary])


def compute_scores(log_density, point, scale):
    """Return the gradient of each row's log density, by central differences of 1e-3 * scale."""
    steps = 1e-3 * np.diag(scale)
    differences = [log_density(point + step) - log_density(point - step) for step in steps]
    return np.transpose(differences) / 2e-3 / scale


def compute_scores_and_hessian(log_density, point, scale):
    """Return each row's score, and the Hessian of the summed log density."""

    def compute_gradient(parameters):
        return compute_scores(log_density, parameters, scale).sum(0)

    steps = 1e-2 * np.diag(scale)
    differences = [compute_gradient(point + h) - compute_gradient(point - h) for h in steps]
    return compute_scores(log_density, point, scale), np.array(differences) / 2e-2 / scale[:, None]
