"""The command line: its syntax, help, errors and imports."""

import re
import subprocess
import sys

import numpy as np
import pytest
from conftest import (
    load_image,
    make_hole_mask,
    make_image,
    parse_scores,
    run_cli,
    save_image,
    train_inpaint,
    write_file,
    write_photos,
)

from imagine_jax import recipes
from imagine_jax.cli.commands import COMMANDS


@pytest.mark.parametrize("arguments", ["", "help", "-h", "--help", "--helpfull", "trian --help"])
def test_help_lists_every_command(arguments):
    result = run_cli(*arguments.split())
    assert (result.exit_code, result.stderr) == (0, "")
    assert re.findall(r"^    (\w+) ", result.stdout, re.MULTILINE) == [*COMMANDS]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_of_a_command_describes_its_flags(name):
    result = run_cli(name, "--help")
    assert result == run_cli("help", name) == run_cli(name, "missing", "--unknown", "-h")
    assert result.exit_code == 0
    assert result.stdout.startswith(f"usage: imagine {name} ")
    documented_flags = set(re.findall(r"^  --([\w.]+)", result.stdout, re.MULTILINE))
    assert documented_flags == {"helpfull", *COMMANDS[name].create_flags()}


def test_list_shows_recipes_and_config_keys():
    listing = run_cli("list").stdout
    assert "takes image, hole; gives image" in listing
    assert "apply --box=X0,Y0,X1,Y1: A rectangle" in listing
    assert re.search(r"--config.retrieval.k +10", run_cli("list", "inpaint").stdout)


@pytest.mark.parametrize(
    "arguments",
    [
        "{run} a.png --hole=hole.png --out=out",
        "--out=out --hole hole.png --noinvert_hole {run} a.png",
        "--overwrite {run} --out out --hole hole.png a.png",
        "{run} a.png -hole hole.png -out=out -nooverwrite",
        "{run} a.png --hole=inverted.png --invert_hole=true --overwrite=false --out=out",
        "{run} a.png --hole=missing.png --hole=hole.png --out=out",
        "--flagfile=flags.txt {run} a.png",
        "{run} --hole=hole.png --out=out -- -images",
    ],
)
def test_every_absl_flag_syntax_is_accepted(workdir, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    hole = make_hole_mask()
    damaged = make_image(0) * ~hole[..., None]
    files = {"a.png": damaged, "-images/a.png": damaged, "hole.png": hole, "inverted.png": ~hole}
    for name, pixels in files.items():
        save_image(tmp_path / name, pixels)
    write_file(tmp_path / "flags.txt", "# A comment.\n--hole=hole.png\n--out=out\n")
    result = run_cli("apply", *arguments.format(run=workdir).split())
    assert result.exit_code == 0, result.stderr
    filled = load_image("out/a.png")
    np.testing.assert_array_equal(filled[~hole], damaged[~hole])
    assert filled[hole].any(axis=-1).all()


def test_config_overrides_may_precede_the_recipe_or_be_in_a_flagfile(tmp_path, monkeypatch):
    monkeypatch.setitem(recipes.MODULES, "brighten", "example_recipe")
    flagfile = write_file(tmp_path / "flags.txt", "--noconfig.bfloat16\n--config.dimming=1\n")
    flags = "--config.steps", 2, f"--flagfile={flagfile}", "-workdir", tmp_path / "run"
    result = run_cli("train", *flags, "brighten")
    assert parse_scores(result)["input_error"] == 0
    assert "2/2" in result.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.stpes=3", "did you mean --config.steps?"),
        ("--config.steps=many", "steps"),
        ("--config.batch_size=0", "at least 1"),
        ("--config.rehearsal.power=3", "from 1 to 2"),
        ("--config.augment.zoom=nan", "from 0 to 3"),
        ("--config.generator.widths=8.5", "must hold integers"),
        ("--config.memory.image=~nobody_x/p", "does not exist"),
        ("--config.discriminator.depths=(3,)", "from 1 to 1"),
        ("--config.memory.image={tmp}/nowhere", "nowhere does not exist"),
        ("--config.memory.image={tmp}/empty", "empty contains no images"),
        ("--config.memory.image={tmp}/few", "at least 3 different images, found 2"),
        ("--config.memory.image={tmp}/truncated", "0.png: truncated"),
        ("--config.memory.image=", "--config.memory.image=DIR"),
        ("--config.holes={tmp}/few", "--config.inputs"),
        ("--config.inputs={tmp}/few --config.holes={tmp}/wide.png", "is 16x16 but"),
        ("--config.benchmark=mnist", "has its own images"),
        ("--wrokdir=x", "wrokdir"),
    ],
)
def test_invalid_training_input_prints_an_error_and_creates_no_workdir(
    photos, tmp_path, flag, message
):
    (tmp_path / "empty").mkdir()
    write_photos(tmp_path / "few", [0, 1])
    save_image(tmp_path / "wide.png", make_hole_mask(16, 20))
    truncated = write_photos(tmp_path / "truncated", range(5)) / "0.png"
    truncated.write_bytes(truncated.read_bytes()[:100])
    result = train_inpaint(photos, tmp_path / "run", *flag.format(tmp=tmp_path).split())
    assert result.exit_code == 1
    assert result.stderr.splitlines() == result.errors
    assert message in result.errors[0]
    assert len(result.errors) == (2 if "wide" in flag else 1)  # One for each invalid file.
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "invalid choice: 'trian'"),
        ("tra inpaint --workdir=x", "choose from"),
        ("--json", "required: COMMAND"),
        ("train inpaint --work=x", "flag 'work'"),
        (
            "train inpaint extra --workdir=x",
            "unexpected argument 'extra'; see `imagine train --help`",
        ),
        ("train inpaint --flagfile=missing.txt", "missing.txt"),
        ("evaluate {run} --js", "flag 'js'"),
        ("evaluate {run} --seed=-1", "--seed=-1"),
        ("evaluate {run} --seed", "Missing value for flag --seed"),
        ("evaluate {run} --config.steps=3", "keeps its --config.steps"),
        ("evaluate crf", "add --inputs and --truth"),
        ("apply crf a.png --adapt=1 --out=x", "flag 'adapt'"),
        ("train", "name a recipe"),
        ("train inpaint --config=a.py --workdir=x", "without --config="),
        ("apply --hole a.png {run} b.png --out x", "b.png does not exist"),
        ("train inpaint", "--workdir is missing"),
        ("train outpaint --workdir=x", "choose from: inpaint"),
        ("train missing.py --workdir=x", "missing.py does not exist"),
        ("apply segment a.png --out=x", "needs training"),
        ("apply layers a.png --config.backbone=none --out=x", "needs training"),
        ("apply {run} a.png --config.backbone=a/b --out=x", "trained with no backbone"),
        ("apply {run} a.png --out=x", "--hole is missing"),
        ("apply {run} a.png --hole=a.png --out=x", "a.png does not exist"),
        ("evaluate nowhere", "holds no trained model"),
    ],
)
def test_an_invalid_command_line_prints_one_error(workdir, arguments, message):
    result = run_cli(*arguments.format(run=workdir).split())
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert message in line


def test_commands_import_only_what_they_use(workdir, tmp_path):
    image = save_image(tmp_path / "a.png", make_image(0))
    hole = save_image(tmp_path / "hole.png", make_hole_mask())
    apply = ["apply", str(workdir), str(image), f"--hole={hole}", f"--out={tmp_path / 'out'}"]
    script = f"""
import sys
from imagine_jax.cli import main
for arguments in ["apply", "--help"], ["list"], {apply}:
    assert main(arguments) == 0
    print("modules:", *sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    after_help, after_list, after_apply = (
        set(line.split()) for line in output.splitlines() if line.startswith("modules:")
    )
    assert not after_help & {"jax", "numpy"}
    assert not after_list & {"imagine_jax.inference.file_processing", "imagine_jax.recipes.model"}
    assert not after_list & {"imagine_jax.dinov2", "huggingface_hub"}
    assert not after_apply & {"huggingface_hub", "safetensors"}
    training_modules = {
        "imagine_jax.training",
        "imagine_jax.evaluation",
        "imagine_jax.recipes.runs",
    }
    assert not after_apply & {*training_modules, "orbax", "tensorflow_datasets", "tensorboardX"}
