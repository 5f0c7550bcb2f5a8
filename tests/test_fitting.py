"""`fit_once`, with a fake clock and a model that only records its step count."""

from types import SimpleNamespace

import numpy as np
import pytest
from ml_collections import ConfigDict

from imagine_jax.evaluation.evaluator import EvaluationResult
from imagine_jax.storage.saved_model import get_trained_steps, read_model
from imagine_jax.storage.workdir import Workdir
from imagine_jax.training import fitting, time_budget
from imagine_jax.training.run import Run


@pytest.fixture
def fit(tmp_path, monkeypatch):
    """A function that runs one command in `tmp_path`. A fit takes 2 s, plus 1 s for each step."""
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    for module in (fitting, time_budget):
        monkeypatch.setattr(module, "time", clock)

    def run_command(steps, max_minutes=0, is_reusable=True, min_steps=1):
        config, step_counts, clock.seconds = {"steps": steps, "max_minutes": max_minutes}, [], 0.0

        def fit_model(step_count):
            step_counts.append(step_count)
            clock.seconds += 2 + step_count
            return run.create_model({"size": np.int32(step_count)})

        def score_model(model):
            return EvaluationResult({"size": float(model.arrays["size"])})

        budget = time_budget.TimeBudget(max_minutes, start_time=0)
        run = Run(ConfigDict(config), config, Workdir(tmp_path), {}, score_model, budget)
        model = fitting.fit_once(run, fit_model, lambda *_: is_reusable, min_steps)
        saved = read_model(run.workdir.model)
        assert saved.config == config
        assert get_trained_steps(saved) == saved.arrays["size"] == model.arrays["size"]
        return SimpleNamespace(
            step_counts=step_counts,
            size=get_trained_steps(saved),
            seconds=clock.seconds,
            validated_steps=[step for step, _ in run.curves.get("held_out/size", [])],
        )

    return run_command


def test_a_model_is_fitted_once_unless_the_request_changes(fit):
    assert fit(100).step_counts == [100]
    assert fit(100).step_counts == fit(100, max_minutes=1).step_counts == []
    assert fit(100, is_reusable=False).step_counts == [100]
    assert fit(120).step_counts == [120]


def test_a_damaged_model_is_fitted_again(fit, tmp_path):
    fit(10)
    (tmp_path / "model.npz").write_bytes(b"damaged")
    assert fit(10).step_counts == [10]


@pytest.mark.parametrize("steps", [300, 1_000_000])
def test_fits_grow_and_end_within_the_time_limit(fit, steps):
    result = fit(steps, max_minutes=3)
    assert result.seconds < 180
    assert result.step_counts == sorted(set(result.step_counts)) == result.validated_steps
    assert 50 < result.size == result.step_counts[-1] < steps


def test_a_generous_time_limit_reaches_the_requested_steps(fit):
    assert fit(64, max_minutes=60).step_counts == [2, 64]


def test_an_expired_time_limit_still_saves_the_smallest_model(fit):
    assert fit(64, max_minutes=0.01, min_steps=5).step_counts == [5]


def test_a_rerun_with_more_time_continues(fit):
    first, second = fit(300, max_minutes=1), fit(300, max_minutes=5)
    assert first.size < second.size < 300
    assert min(second.validated_steps) > first.size
    assert fit(300).step_counts == [300]


@pytest.mark.parametrize("first_limit", [0, 5])
def test_a_rerun_with_less_time_keeps_the_larger_fit(fit, first_limit):
    first, second = fit(300, max_minutes=first_limit), fit(400, max_minutes=1)
    assert max(second.step_counts) < first.size == second.size


def test_a_fit_with_more_steps_than_requested_is_not_reused(fit):
    fit(100)
    assert fit(10, max_minutes=60).step_counts == [1, 10]
