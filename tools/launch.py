"""Start `imagine` on every host of a Cloud TPU, or as a Slurm job.

This script needs only the standard library, so it runs on a laptop or a login node without an
installation. docs/how-to/pods.md has examples.
"""

import argparse
import shlex
import subprocess
import sys

# A detached run survives the end of the SSH connection, but its exit status is lost. The script
# therefore first checks that the package can be imported and that the log is writable.
_TPU_SCRIPT = (
    "%(python)s -c %(check)s && touch imagine.log"
    " && { nohup %(command)s >>imagine.log 2>&1 </dev/null & }"
)
_IMPORT_CHECK = """\
import sys
try:
    assert sys.version_info >= (3, 11), "Python 3.11 or later is needed"
    import imagine_jax.cli.train
except Exception as error:
    sys.exit(f"error: {sys.executable} cannot import imagine_jax ({error}); set --python")"""
# Slurm's --requeue covers preemption and node failure, but not the time limit. Before that limit,
# the batch shell receives USR1, which interrupts its first `wait`. It then sends TERM, so the tasks
# save and exit, and requeues the job unless they have finished.
# A cancelled or failed job is not requeued.
_SLURM_SCRIPT = (
    "{ expiring=; trap 'expiring=1; scancel --signal=TERM $SLURM_JOB_ID' USR1;"
    " srun %(cpu_flag)s %(command)s & wait $!; status=$?;"
    ' if [ "$expiring" ]; then wait $!; status=$?;'
    " [ $status = 0 ] || scontrol requeue $SLURM_JOB_ID; fi; exit $status; }"
)


def _quote_path(path: str) -> str:
    """Return `path` quoted for a shell, except for a leading ~/, which the remote shell expands."""
    return f"~/{shlex.quote(path[2:])}" if path.startswith("~/") else shlex.quote(path)


def _build_host_script(
    options: argparse.Namespace, imagine_arguments: list[str], template: str, **fields: str
) -> str:
    """Return a POSIX shell script from `template`, filled with `python`, `command` and `fields`."""
    steps = [f"cd -- {_quote_path(options.directory)}"] if options.directory else []
    if options.cache:
        steps.append(f"export IMAGINE_CACHE={_quote_path(options.cache)}")
    python = _quote_path(options.python)
    command = f"{python} -m imagine_jax {shlex.join([*imagine_arguments, '--detect_cluster'])}"
    return " && ".join([*steps, template % {"python": python, "command": command, **fields}])


def _build_tpu_command(options: argparse.Namespace, imagine_arguments: list[str]) -> list[str]:
    project_flags = [f"--project={options.project}"] if options.project else []
    check = shlex.quote(_IMPORT_CHECK)
    return [
        *("gcloud", "compute", "tpus", "tpu-vm", "ssh", options.name),
        *(f"--zone={options.zone}", *project_flags, "--worker=all"),
        f"--command={_build_host_script(options, imagine_arguments, _TPU_SCRIPT, check=check)}",
    ]


def _build_slurm_command(options: argparse.Namespace, imagine_arguments: list[str]) -> list[str]:
    gpu_count, cpu_flag = options.gpus_per_node, f"--cpus-per-task={options.cpus_per_task}"
    script = _build_host_script(options, imagine_arguments, _SLURM_SCRIPT, cpu_flag=cpu_flag)
    return [
        *("sbatch", "--job-name=imagine", f"--nodes={options.nodes}", cpu_flag),
        # On Slurm, JAX assigns one GPU to each process.
        f"--ntasks-per-node={gpu_count or 1}",
        *([f"--gpus-per-node={gpu_count}"] if gpu_count else []),
        # The run saves a checkpoint two minutes before its time limit, and resumes once requeued.
        *("--signal=B:USR1@120", "--requeue", "--open-mode=append", *options.sbatch),
        f"--wrap={script}",
    ]


def _build_parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "--dry-run", action="store_true", help="print the command without running it"
    )
    shared.add_argument("--directory", help="the working directory on each host")
    shared.add_argument("--python", default="python3", help="the hosts' Python with imagine_jax")
    shared.add_argument("--cache", help="a directory or bucket for records, shared by all hosts")
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="The arguments after a lone -- are passed to `imagine`."
    )
    subparsers = parser.add_subparsers(required=True, dest="target")
    tpu = subparsers.add_parser("tpu", parents=[shared], help="run on an existing Cloud TPU")
    tpu.add_argument("name")
    tpu.add_argument("--zone", required=True)
    tpu.add_argument("--project")
    slurm = subparsers.add_parser("slurm", parents=[shared], help="submit a Slurm job")
    slurm.add_argument("--nodes", type=int, default=1)
    slurm.add_argument("--gpus-per-node", type=int, default=1)
    slurm.add_argument("--cpus-per-task", type=int, default=4)
    slurm.add_argument(
        "--sbatch", action="append", default=[], help="a flag for sbatch, as in --sbatch=--time=60"
    )
    return parser


def main(arguments: list[str]) -> int:
    parser = _build_parser()
    separator_index = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:separator_index])
    imagine_arguments = arguments[separator_index + 1 :]
    if imagine_arguments[:1] not in (["train"], ["retrieve"]):
        parser.error("after a lone --, pass `train` or `retrieve` and its arguments")
    build_command = _build_tpu_command if options.target == "tpu" else _build_slurm_command
    command = build_command(options, imagine_arguments)
    print(shlex.join(command), flush=True)
    try:
        return 0 if options.dry_run else subprocess.call(command)
    except FileNotFoundError:
        parser.exit(1, f"error: {command[0]} is not installed; install it, or add --dry-run\n")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
