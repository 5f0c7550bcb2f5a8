"""A fork server that runs `imagine` in separate processes, with tracing and failure injection.

Importing takes longer than most of these runs, so the server imports once and forks for each job.
It answers each line of JSON with one line: a job with its PID, and a PID with that job's result.

A job's plan may have these keys:
    signal: The injected failure is this signal, by name.
    max_file_bytes: The injected failure is this limit on the size of files.
    clock_jump: The injected failure advances `time.monotonic` by this many seconds.
    step: Inject the failure after this training step.
    before_rename: Inject the failure before a file is renamed to a path that matches this regex.
    before_mkdir: The same, before a directory is created.
    report: Write the files and rows that the process has read to this path, as JSON.
"""

import gc
import importlib
import json
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

from imagine_jax import cli, recipes, retrieval
from imagine_jax.data import batches, record_cache
from imagine_jax.lazy_arrays import LazyArray
from imagine_jax.runtime import distributed
from imagine_jax.runtime.sharding import select_shardings

# None of these may compute with JAX, or no fork could join a cluster.
PRELOADED_MODULES = (
    "imagine_jax.cli.train",
    "imagine_jax.recipes.inpaint.evaluation",
    "imagine_jax.recipes.inpaint.training",
    "imagine_jax.training.adversarial",
    "imagine_jax.evaluation.report",
    "matplotlib.backends.backend_svg",
)
TIMEOUT_SECONDS = 180


def trace_row_reads():
    """Return the rows that this process reads, and the result, for each sharded operation."""
    values, read_indices = np.arange(41, dtype=np.float32)[:, None] // 2, []
    array = LazyArray(41, lambda rows: read_indices.extend(rows.tolist()) or values[rows], values)
    traces = {}

    def record_trace(name, result):
        traces[name] = {"rows": sorted(set(read_indices)), "result": np.asarray(result).tolist()}
        read_indices.clear()

    def generate_examples(items):
        return ({"value": row} for row in array[items])

    with distributed.collective_scope():
        records = record_cache.load_cached_records("x", 8, generate_examples, min_items_per_shard=2)
        record_trace("decoding", records["value"])
        shardings = select_shardings(8)
        record_trace("retrieval", retrieval.nearest([[9.9], [0]], array, 3)[0])
        record_trace("single_row", retrieval.nearest([[1.0]], [[3.0]], 1)[0])
        record_trace("resident", batches.replicate_data(array, shardings, 10**6))
        batch = next(
            batches.create_batch_stream(array, lambda x, _: x[5 * np.arange(8)], 0, shardings)(0)
        )
        record_trace("batch", jax.jit(lambda x: x, out_shardings=shardings.replicated)(batch))
    return traces


def run_job(arguments, plan):
    opened_paths = []

    def inject_failure():
        if "max_file_bytes" in plan:
            resource.setrlimit(resource.RLIMIT_FSIZE, (plan["max_file_bytes"],) * 2)
        elif "clock_jump" in plan:
            monotonic = time.monotonic
            time.monotonic = lambda: monotonic() + plan["clock_jump"]
        else:
            os.kill(os.getpid(), getattr(signal, plan["signal"]))

    def handle_audit_event(event, event_arguments):
        if event == "open":
            opened_paths.append(str(event_arguments[0]))
        for name, path_index in (("rename", 1), ("mkdir", 0)):
            pattern = plan.get(f"before_{name}") if event == f"os.{name}" else None
            if pattern and re.search(pattern, str(event_arguments[path_index])):
                inject_failure()

    def update_bar(bar):
        bar.n += 1
        if bar.n == plan["step"]:
            inject_failure()

    sys.addaudithook(handle_audit_event)
    if "step" in plan:
        tqdm.update = update_bar
    exit_code = cli.main(arguments)
    if "report" in plan:
        Path(plan["report"]).write_text(json.dumps({"opened": opened_paths, **trace_row_reads()}))
    return exit_code


def fork_job(job):
    """Return the child's PID, and its stdout and stderr pipes. The child exits normally."""
    pipes = os.pipe(), os.pipe()
    if pid := os.fork():
        for _, write_end in pipes:
            os.close(write_end)
        return pid, [read_end for read_end, _ in pipes]
    for descriptor, (_, write_end) in enumerate(pipes, start=1):
        os.dup2(write_end, descriptor)
    signal.alarm(TIMEOUT_SECONDS)
    os.environ["IMAGINE_CACHE"] = job["cache"]
    jax.config.update("jax_num_cpu_devices", job["device_count"])
    sys.exit(run_job(job["arguments"], job["plan"]))


def wait_for_job(pid, pipes):
    with open(pipes[0]) as stdout, open(pipes[1]) as stderr:
        error_text = stderr.read()  # It is read first, since only stderr can fill its pipe.
        texts = stdout.read(), error_text
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), *texts


def serve_requests():
    gc.set_threshold(50_000)  # As in conftest.py.
    for module in PRELOADED_MODULES:
        importlib.import_module(module)
    recipes.MODULES["brighten"] = "example_recipe"
    gc.freeze()
    pipes = {}
    for request in map(json.loads, sys.stdin):
        if isinstance(request, int):
            response = wait_for_job(request, pipes.pop(request))
        else:
            response, pipes[response] = fork_job(request)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests()
