"""Depth in metres, as a float TIFF or a `.npy` file, keeps its unit and its precision."""

import numpy as np
import pytest
import tifffile
from conftest import make_image, run_cli, save_image
from numpy.testing import assert_allclose

from imagine_jax.data.sources import get_file_id
from imagine_jax.errors import InputError
from imagine_jax.io import depth
from imagine_jax.recipes import upsample
from imagine_jax.storage.saved_model import SavedModel

NODATA_TAG = 42113, "s", 0, "-9999", True


def test_upsampling_keeps_the_unit_and_the_precision(tmp_path):
    is_near = np.indices((64, 96))[1] < 40
    # Neither value is a whole number of millimetres, and one is beyond 16 bits of them.
    expected = np.where(is_near, 0.51234, 87.65432)
    guide_path = save_image(tmp_path / "guide.png", np.uint8(200) * is_near)
    coarse = expected[::8, ::8].copy()
    coarse[3, 10] = np.nan
    (inputs := tmp_path / "inputs").mkdir()
    np.save(inputs / "array.npy", coarse)
    tifffile.imwrite(inputs / "float64.TIFF", coarse, compression="zlib")
    filled = np.nan_to_num(coarse, nan=-9999).astype(np.float32)
    tifffile.imwrite(inputs / "nodata.tif", filled, extratags=[NODATA_TAG])
    output_directory = tmp_path / "out"
    result = run_cli(
        "apply", "upsample", inputs, f"--guide={guide_path}", f"--out={output_directory}"
    )
    assert result.exit_code == 0, result.stderr
    assert "in the file's own unit" in result.stderr
    for name in ("array.npy", "float64.tif", "nodata.tif"):
        path = output_directory / name
        values = np.load(path) if path.suffix == ".npy" else tifffile.imread(path)
        assert_allclose(values, np.float32(expected), atol=0.005, strict=True)
        # The filter reaches two cells from the edge, and its correction two more.
        for columns in (np.s_[:8], np.s_[72:]):
            assert_allclose(values[:, columns], expected[:, columns], rtol=2e-6)
        assert depth.is_generated_file(path)
    assert not any(map(depth.is_generated_file, inputs.iterdir()))


def test_training_on_metres_matches_training_on_millimetres(tmp_path):
    rng = np.random.default_rng(0)
    millimetres = rng.integers(500, 9000, (3, 16, 16), np.uint16)
    for directory in ("metres", "millimetres"):
        (tmp_path / directory).mkdir()
    for index, values in enumerate(millimetres):
        save_image(tmp_path / "guides" / f"{index}.png", rng.integers(0, 256, (16, 16), np.uint8))
        save_image(tmp_path / "millimetres" / f"{index}.png", values)
        write, suffix = (np.save, "npy") if index else (tifffile.imwrite, "tif")
        write(tmp_path / "metres" / f"{index}.{suffix}", values / 1000)

    ground_truth = {}
    for directory in ("metres", "millimetres"):
        config = upsample.defaults()
        config.update(factor=4, crop=2, min_crops=1)
        config.memory.update(sharp=str(tmp_path / directory), guide=str(tmp_path / "guides"))
        dataset = upsample.RECIPE.load_dataset(config, None)
        # The records span 0.25 to 0.75 of 16 bits in any unit.
        depth_planes = np.asarray(dataset.load_training_data().arrays[:])[..., 0] / 65535
        assert_allclose(np.quantile(depth_planes, [0.01, 0.99]), [0.25, 0.75], atol=0.02)
        files = sorted([*dataset.train, *dataset.evaluation], key=lambda file: file.stem)
        model = SavedModel(config.to_dict(), {"held_out": list(map(get_file_id, files))}, {})
        evaluator = upsample.RECIPE.build_evaluator(model, dataset._replace(evaluation=files))
        examples = [load_example() for load_example in evaluator.list_examples("test", 0)]
        ground_truth[directory] = [example.truth["values"][..., 0] for example in examples]
    assert_allclose(ground_truth["millimetres"], millimetres)
    assert_allclose(ground_truth["metres"], millimetres / 1000, rtol=1e-6)


def test_depth_maps_of_one_scene_are_in_the_same_split(tmp_path):
    rng = np.random.default_rng(0)
    for scene in range(5):
        for suffix in ("png", "jpg"):
            save_image(
                tmp_path / "guides" / f"{scene}_{suffix}.{suffix}", make_image(scene, 48, 48)
            )
            np.save(tmp_path / f"{scene}_{suffix}.npy", rng.uniform(1, 9, (48, 48)))
    config = upsample.defaults()
    config.memory.update(sharp=str(tmp_path), guide=str(tmp_path / "guides"))
    train_files, evaluation_files, *_ = upsample.RECIPE.load_dataset(config, None)
    assert (len(train_files), len(evaluation_files)) == (8, 2)
    assert len({source_file.stem[0] for source_file in evaluation_files}) == 1


@pytest.mark.parametrize("array", [np.zeros(5), np.zeros((8, 8, 9)), np.full((2, 2), "a")])
def test_array_with_invalid_shape_or_dtype_is_rejected(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(InputError, match=r"a\.npy: the array is .* of shape"):
        depth.read_values(tmp_path / "a.npy")
