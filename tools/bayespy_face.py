"""The face model in BayesPy, as a speed baseline and as a reference for the tests."""

import numpy as np
from bayespy.inference import VB
from bayespy.nodes import Gaussian, GaussianARD, SumMultiply

from imagine_jax.messages.layered import MomentsByName


def run_vmp(
    priors: MomentsByName, image: np.ndarray, sigma: float, iterations: int
) -> tuple[dict[str, np.ndarray], VB]:
    """Run `iterations` sweeps of variational message passing, in this package's update order.

    The variables have `priors`, and `image` has noise with the standard deviation `sigma`. Return
    the posterior means, and BayesPy's engine, which can compute the ELBO.
    """
    mean, variance = (np.float64(x) for x in priors["reflectance"])
    nodes = {"reflectance": GaussianARD(mean, 1 / variance, shape=())}
    for name in ("normals", "light"):
        mean, covariance = (np.float64(x) for x in priors[name])
        nodes[name] = Gaussian(mean, np.linalg.inv(covariance))
    observation = GaussianARD(SumMultiply(",i,i->", *nodes.values()), sigma**-2)
    observation.observe(np.float64(image[..., 0]))
    for name in ("normals", "reflectance", "light") * iterations:
        nodes[name].update()
    return {name: node.u[0] for name, node in nodes.items()}, VB(observation, *nodes.values())
