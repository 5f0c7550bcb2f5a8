"""Errors of a layered model's beliefs, at each iteration of message passing."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from imagine_jax import messages
from imagine_jax.data.probabilistic.problems import Problems
from imagine_jax.evaluation.probabilistic.quantities import compute_error_norm
from imagine_jax.messages.families import dot_product
from imagine_jax.messages.layered import Beliefs

Means = Mapping[str, Any]
# From the beliefs' means and one problem, without a batch axis, to named errors.
ErrorFunction = Callable[[Means, Problems], dict[str, Array]]


def compute_errors(means: Means, problem: Problems) -> dict[str, Array]:
    """Compute the error of each of `means` whose truth `problem` has."""
    return {
        f"{name}_error": compute_error_norm(mean - problem.truth[name])
        for name, mean in means.items()
        if name in problem.truth
    }


def compute_square_errors(means: Means, problem: Problems) -> dict[str, Array]:
    """Return `compute_errors` of `means` and `problem`, and whether the centre is within 1 px."""
    errors = compute_errors(means, problem)
    if "centre_error" in errors:
        errors["within_pixel_share"] = errors["centre_error"] <= 1
    return errors


def _compute_angle_degrees(first: Float[Array, "*n 3"], second: Float[Any, "*n 3"]) -> Array:
    cosine = dot_product(first, second) * jax.lax.rsqrt(
        dot_product(first, first) * dot_product(second, second) + 1e-20
    )
    return jnp.degrees(jnp.arccos(cosine.clip(-1, 1)))


def _recognise_person(reflectance: Float[Array, " pixels"], problem: Problems) -> dict[str, Array]:
    """Return whether `reflectance` is closer to its truth than to any other person's reference."""
    assert problem.references is not None
    references = problem.references.reshape(-1, len(reflectance))
    is_other_person = jnp.arange(len(references)) != problem.person_index

    def compute_similarities(candidates: Array | np.ndarray) -> tuple[Array, Array]:
        """Return the correlation and the negated squared distance, up to common terms."""
        centred = candidates - candidates.mean(axis=-1, keepdims=True)
        norms = jnp.sqrt(dot_product(centred, centred))
        squares = dot_product(candidates, candidates)
        correlations = dot_product(centred, reflectance) / norms
        return correlations, 2 * dot_product(candidates, reflectance) - squares

    # The truth replaces the person's reference, which was estimated with this image too.
    true_similarities = compute_similarities(problem.truth["reflectance"].ravel())
    by_correlation, by_rmse = (
        similarity > jnp.max(others, where=is_other_person, initial=-jnp.inf)
        for similarity, others in zip(
            true_similarities, compute_similarities(references), strict=True
        )
    )
    return {"recognition": by_correlation, "recognition_by_rmse": by_rmse}


def compute_face_errors(means: Means, problem: Problems) -> dict[str, Array]:
    """Compute the errors of a face's `means` against whichever truth `problem` has."""
    truth, errors = problem.truth, {}
    for name in filter(truth.__contains__, ("light", "normals")):
        errors[f"{name}_error_degrees"] = _compute_angle_degrees(means[name], truth[name]).mean()
    if "reflectance" in truth:
        residual = means["reflectance"].ravel() - truth["reflectance"].ravel()
        errors["reflectance_rmse"] = jnp.sqrt(jnp.mean(residual**2))
    if problem.references is not None:
        errors |= _recognise_person(means["reflectance"].ravel(), problem)
    derived = {n: x for n, x in means.items() if n not in ("light", "normals", "reflectance")}
    return errors | compute_errors(derived, problem)


@partial(jax.jit, static_argnums=(0, 1, 2))
def trace_mean_errors(
    error_function: ErrorFunction,
    model: messages.Layered,
    iterations: int,
    problems: Problems,
    initial_beliefs: Beliefs,
    keep: bool,
) -> dict[str, Float[Array, " iterations+1"]]:
    """Return each error's mean over the problems, after 0 to `iterations` sweeps.

    Args:
        error_function: Computes the errors of one problem.
        model: The layered model.
        iterations: The number of sweeps.
        problems: The observations and their truth.
        initial_beliefs: The consensus for each problem.
        keep: Whether the consensus messages are kept after the first sweep.
    """

    def trace_problem(observed: Any, truth: Any, person_index: Any, initial: Beliefs) -> Any:
        problem = Problems(observed, truth, problems.references, person_index)

        def measure_beliefs(beliefs: Beliefs) -> dict[str, Array]:
            return error_function({name: x.moments.mean for name, x in beliefs.items()}, problem)

        return messages.trace(model, observed, initial, iterations, keep, measure_beliefs)[1]

    errors = messages.over_problems(
        trace_problem, problems.observed, problems.truth, problems.person_index, initial_beliefs
    )
    return jax.tree.map(lambda x: x.mean(axis=0), errors)
