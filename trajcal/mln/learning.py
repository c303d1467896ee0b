"""Weight learning from a fully observed world."""

import itertools

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from trajcal.base import progress
from trajcal.base.kernels import kernel
from trajcal.mln.inference import build_incidence, run_gibbs_sweep
from trajcal.mln.network import GroundNetwork

_MAX_ITERATIONS = 150
_PERCEPTRON_PRIOR_SD = 2.0  # Alchemy's default


class PseudoLikelihood:
    """Negative log pseudo-likelihood: the sum of −log P(unknown | all other unknowns).

    It equals the negative log-likelihood if the network has no edges.

    Args:
        network: Ground network.
        world: Observed value of each unknown, shape [unknown].
    """

    def __init__(self, network: GroundNetwork, world: np.ndarray) -> None:
        self.world = world
        self.value_count = network.value_count
        self.pattern_counts, self.pattern_table = network.build_conditional_factors(world)

    def __call__(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient at `weights`."""
        pattern_scores = (self.pattern_table @ weights).reshape(-1, self.value_count)
        loss, gradient = _compute_softmax_loss(
            self.pattern_counts.indptr,
            self.pattern_counts.indices,
            self.pattern_counts.data,
            pattern_scores,
            self.world,
        )
        return loss, self.pattern_table.T @ gradient.ravel()

    def estimate_curvature(self) -> np.ndarray:
        """Approximate the diagonal of the Hessian, shape [weight], for preconditioning."""
        value_frequencies = np.bincount(self.world, minlength=self.value_count) / len(self.world)
        squares = np.bincount(
            self.pattern_counts.indices, self.pattern_counts.data**2, minlength=self.pattern_counts.shape[1]
        )
        mean = sparse.kron(sparse.eye_array(len(squares)), value_frequencies[None]) @ self.pattern_table
        return self.pattern_table.power(2).T @ np.outer(squares, value_frequencies).ravel() - mean.power(2).T @ squares


@kernel
def _compute_softmax_loss(
    start: np.ndarray, pattern: np.ndarray, count: np.ndarray, pattern_scores: np.ndarray, world: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the cross-entropy and its gradient in `pattern_scores`.

    `start`, `pattern` and `count` are the CSR arrays of the [unknown, pattern] count matrix.
    """
    value_count = pattern_scores.shape[1]
    loss = 0.0
    gradient = np.zeros_like(pattern_scores)
    scores = np.empty(value_count)
    errors = np.empty(value_count)
    for unknown in range(len(world)):
        scores[:] = 0.0
        for entry in range(start[unknown], start[unknown + 1]):
            for value in range(value_count):
                scores[value] += count[entry] * pattern_scores[pattern[entry], value]

        max_score = scores.max()
        total = 0.0
        for value in range(value_count):
            errors[value] = np.exp(scores[value] - max_score)
            total += errors[value]
        loss += max_score + np.log(total) - scores[world[unknown]]
        for value in range(value_count):
            errors[value] /= total
        errors[world[unknown]] -= 1.0

        for entry in range(start[unknown], start[unknown + 1]):
            for value in range(value_count):
                gradient[pattern[entry], value] += count[entry] * errors[value]
    return loss, gradient


def fit_pseudo_likelihood(
    network: GroundNetwork,
    world: np.ndarray,
    prior_mean: np.ndarray | float = 0.0,
    prior_sd: float = 1.0,
    smoothness_sd: float = 0.4,
    initial_weights: np.ndarray | None = None,
) -> np.ndarray:
    """Maximise the pseudo-likelihood under Gaussian priors with L-BFGS.

    The smoothness prior along ordered types lets a rare constant share strength with the adjacent constants.

    Args:
        network: Ground network.
        world: Observed value of each unknown, shape [unknown].
        prior_mean: Prior mean of the weights, a scalar or shape [weight].
        prior_sd: Prior standard deviation of the weights.
        smoothness_sd: Prior standard deviation of the weights' second differences along ordered types.
        initial_weights: Starting point, shape [weight]. Defaults to `prior_mean`.

    Returns:
        Weights, shape [weight]. Fixed weights keep their values.
    """
    program = network.program
    is_free = np.isnan(program.fixed_weights)
    objective = PseudoLikelihood(network, world)
    precision = (
        sparse.eye_array(len(is_free)) / prior_sd**2
        + program.second_differences.T @ program.second_differences / smoothness_sd**2
    )
    scale = is_free / np.sqrt(np.maximum(objective.estimate_curvature(), 0) + precision.diagonal())
    origin = np.where(is_free, prior_mean if initial_weights is None else initial_weights, program.fixed_weights)
    evaluations = itertools.count()

    def compute_penalized_loss(scaled_offsets: np.ndarray) -> tuple[float, np.ndarray]:
        progress.report_progress("Learning weights", min(next(evaluations) / _MAX_ITERATIONS, 1))
        weights = origin + scale * scaled_offsets
        loss, gradient = objective(weights)
        deviation = (weights - prior_mean) * is_free
        prior_gradient = precision @ deviation
        return loss + deviation @ prior_gradient / 2, scale * (gradient + prior_gradient)

    options = {"maxiter": _MAX_ITERATIONS, "ftol": 1e-7, "maxcor": 20}
    with threadpool_limits(1, "blas"):  # on vectors this short, extra BLAS threads only busy-wait
        result = minimize(compute_penalized_loss, np.zeros(len(origin)), jac=True, method="L-BFGS-B", options=options)
    return origin + scale * result.x


def fit_voted_perceptron(network: GroundNetwork, world: np.ndarray, epochs: int = 1_000, seed: int = 0) -> np.ndarray:
    """Learn weights with Alchemy's voted perceptron.

    Each epoch steps along the observed counts of true groundings minus the counts in a Gibbs sample. A weight's
    learning
    rate is inverse to its number of true groundings, so that rare classes are learned as fast as common ones.

    Args:
        network: Ground network.
        world: Observed value of each unknown, shape [unknown].
        epochs: Number of updates, each with one Gibbs sweep.
        seed: Seed of the Gibbs sampler.

    Returns:
        The mean of the weights over the second half of the epochs, shape [weight].
    """
    rng = np.random.default_rng(seed)
    is_free = np.isnan(network.program.fixed_weights)
    weights = np.nan_to_num(network.program.fixed_weights)
    groundings, groundings_per_unknown = network.count_open_groundings()
    true_counts = groundings + network.count_true_groundings(world)
    learning_rate = 1 / max(groundings_per_unknown.max(), 1)  # an unknown's groundings all change together

    incidence = build_incidence(network.edges, len(world))
    sample = world.copy()
    weight_sum = np.zeros(len(weights))
    for epoch in range(epochs):
        progress.report_progress("Learning weights", epoch / epochs)
        run_gibbs_sweep(network.compute_log_potentials(weights), incidence, sample, rng.random(len(world)))
        sampled_counts = groundings + network.count_true_groundings(sample)
        gradient = true_counts - sampled_counts - weights / _PERCEPTRON_PRIOR_SD**2
        weights += is_free * learning_rate * gradient / np.maximum(np.maximum(true_counts, sampled_counts), 1)
        if epoch >= epochs // 2:
            weight_sum += weights
    return weight_sum / (epochs - epochs // 2)
