"""Mesh decoding in every supported dialect, and outputs that change only the vertices."""

import struct

import numpy as np
import pytest
import trimesh
from conftest import write_file

from imagine_jax.errors import InputError
from imagine_jax.io.meshes import is_generated_file, open_mesh_writer, read_mesh
from imagine_jax.recipes import denoise_mesh

CORNERS = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0], [2, 0, 0], [2, 1, 0], [3, 0.5, 0]])
# The total area is 2.5.
POLYGONS = [(0, 1, 2, 3), (1, 4, 6, 5, 2)]


def format_rows(row_suffix=""):
    faces = ([len(polygon), *polygon] for polygon in POLYGONS)
    return "".join(" ".join(map(str, row)) + f"{row_suffix}\n" for row in [*CORNERS, *faces])


def format_ply_header(encoding, leading_lines="", trailing_lines="", face_count=2):
    return (
        f"ply\nformat {encoding} 1.0\n{leading_lines}element vertex 7\n"
        "property float x\nproperty float y\nproperty float z\n"
        f"element face {face_count}\nproperty list uchar int vertex_indices\n"
        f"{trailing_lines}end_header\n"
    )


TRIANGLES = [(x[0], *x[n : n + 2]) for x in POLYGONS for n in range(1, len(x) - 1)]


def pack_binary_body(byte_order, row_suffix=b"", polygons=TRIANGLES):
    faces = (struct.pack(f"{byte_order}B{len(x)}i", len(x), *x) + row_suffix for x in polygons)
    return CORNERS.astype(f"{byte_order}f4").tobytes() + b"".join(faces)


MESH_FILES = {
    "polygons.off": "OFF\n7 2 0\n" + format_rows(),
    "ModelNet.OFF": "OFF7 2 0\r\n" + format_rows("\r"),
    "colours.off": "# é\nCOFF\n7 2 0\n" + format_rows(" 255 0 0 255"),
    "spaced.ply": (format_ply_header("ascii", "\n") + format_rows("\n")).replace("\n", " \r\n"),
    "big-endian.ply": format_ply_header("binary_big_endian", face_count=len(TRIANGLES)).encode()
    + pack_binary_body(">"),
    "code page.ply": format_ply_header(
        "binary_little_endian", "comment é\n", "property uchar red\n", len(TRIANGLES)
    ).encode("cp1252")
    + pack_binary_body("<", b"\7"),
    "mixed polygons.ply": format_ply_header("binary_little_endian").encode()
    + pack_binary_body("<", polygons=POLYGONS),
    "further lists.ply": format_ply_header(
        "binary_big_endian",
        "element material 2\nproperty list ushort uchar name\nelement edge 0\nproperty int a\n",
        "property list uint8 float32 texcoord\n",
    ).encode()
    + b"\0\1a\0\2bc"
    + pack_binary_body(">", b"\1\0\0\0\0", POLYGONS[::-1]),
    "one line.ply": format_ply_header("ascii").replace("\n", "\r")
    + format_rows().replace("\n", " "),
}


@pytest.mark.parametrize("name", MESH_FILES)
def test_all_mesh_dialects_round_trip_and_detect_truncation(tmp_path, name):
    path = write_file(tmp_path / name, MESH_FILES[name])
    mesh, mesh_file = read_mesh(path)
    first, second, third = mesh.vertices[mesh.faces.T]
    assert np.cross(second - first, third - first)[:, 2].sum() == 2 * 2.5
    with open_mesh_writer(path, mesh_file) as write_chunk:
        write_chunk(mesh.vertices + 0.25)
    np.testing.assert_equal(tuple(read_mesh(path)[0]), (CORNERS + 0.25, mesh.faces))
    assert is_generated_file(path)
    content = write_file(path, MESH_FILES[name]).read_bytes()
    for end in (content.rindex(b"5 1 4") if b"5 1 4" in content else -3, -70):
        with pytest.raises(InputError, match=f"{name}: truncated"):
            read_mesh(write_file(path, content[:end]))


VERTEX_ROWS = "0 0 0", "1 0 0", "1 1 0", "0 1 0", "2 0 0"
TEXT_TEMPLATES = {
    "obj": "\ufeffmtllib a.mtl\r\no é\r\n# C:\\models\\\r\n"
    + "v {} 1 0 0\r\n" * 5
    + "vt 0 0\r\nusemtl a\r\nf 1/1 2/1 3/1 4/1\r\nusemtl b\r\nf 2 5 3",
    "off": "COFF # é\n\n5 2 0\n" + "{} 9 9 9 255\n" * 5 + "4 0 1 2 3\n3 1 4 2",
    "ply": "ply\nformat ascii 1.0\nelement vertex 5\nproperty uchar quality\nproperty double x\n"
    "property double y\nproperty double z\nelement face 2\nproperty list uchar int vertex_indices\n"
    "end_header\n" + "7 {}\n" * 5 + "4 0 1 2 3\n3 1 4 2",
}


def transform_mesh_file(path, transform):
    mesh, mesh_file = read_mesh(path)
    with open_mesh_writer(path, mesh_file) as write_chunk:
        write_chunk(transform(mesh.vertices))
    return path.read_bytes()


@pytest.mark.parametrize("suffix", TEXT_TEMPLATES)
def test_output_differs_from_input_only_in_coordinates(suffix, tmp_path):
    path = tmp_path / f"a.{suffix.upper()}"
    path.write_bytes(TEXT_TEMPLATES[suffix].format(*VERTEX_ROWS).encode())
    assert len(read_mesh(path)[0].faces) == 3
    shifted_rows = (
        " ".join(str(int(x) + 1e7 + 0.25) for x in corner.split()) for corner in VERTEX_ROWS
    )
    lines = [
        line
        for line in transform_mesh_file(path, lambda x: x + 1e7 + 0.25).decode().splitlines()
        if "imagine_jax" not in line
    ]
    assert lines == TEXT_TEMPLATES[suffix].format(*shifted_rows).lstrip("\ufeff").splitlines()


@pytest.mark.parametrize("suffix", ["obj", "ply"])
def test_a_result_has_no_stale_normals(suffix, tmp_path):
    path, mesh = (
        tmp_path / f"a.{suffix}",
        trimesh.creation.icosphere(3).apply_scale([0.8, 1.0, 1.2]),
    )
    assert mesh.vertex_normals.any()
    mesh.export(path)
    transform_mesh_file(path, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True))
    result = trimesh.load(path, process=False)
    np.testing.assert_allclose(result.vertex_normals, result.vertices, atol=0.02)


@pytest.mark.parametrize(
    ("suffix", "old", "new", "cause"),
    [
        ("obj", "f 2 5 3", "f 0 4 2", "counts from 1"),
        ("off", "5 2 0", "5 9 0", "truncated"),
        ("ply", "face 2", "face 9", "truncated"),
        ("ply", "face 2", "face 1", "more data than its header declares"),
        ("ply", "vertex 5", "vertex 99999999999", "truncated"),
    ],
)
def test_inconsistent_mesh_is_rejected(suffix, old, new, cause, tmp_path):
    (path := tmp_path / f"a.{suffix}").write_bytes(
        TEXT_TEMPLATES[suffix].format(*VERTEX_ROWS).replace(old, new).encode()
    )
    with pytest.raises(InputError, match=cause):
        read_mesh(path)


def test_triangle_strips_are_read(tmp_path):
    header = format_ply_header("ascii", face_count=1).replace("face", "tristrips")
    vertex_rows = "".join(format_rows().splitlines(keepends=True)[:7])
    path = write_file(tmp_path / "a.ply", f"{header}{vertex_rows}10 0 1 3 2 -1 1 4 2 6 5")
    mesh, _ = read_mesh(path)
    assert {*map(frozenset, mesh.faces.tolist())} == {
        *map(frozenset, [(0, 1, 3), (1, 2, 3), (1, 4, 2), (4, 2, 6), (2, 6, 5)])
    }


def test_text_declared_float_keeps_the_digits_of_map_coordinates(tmp_path):
    vertices = CORNERS + np.array([500_000.123456, 5_400_000.654321, 300])
    rows = "".join("{} {} {}\n".format(*vertex) for vertex in vertices)
    path = write_file(
        tmp_path / "a.ply", f"{format_ply_header('ascii', face_count=1)}{rows}3 0 1 2"
    )
    np.testing.assert_array_equal(read_mesh(path)[0].vertices, vertices)
    transform_mesh_file(path, lambda x: x + 0.001)
    np.testing.assert_array_equal(trimesh.load(path, process=False).vertices, vertices + 0.001)


@pytest.mark.parametrize(
    ("ply_type", "dtype", "offset", "expected_type"),
    [
        ("float", ">f4", 0.1, "float"),
        ("float", ">f4", 5e6 + 0.1, "double"),
        ("short", ">i2", 0.1, "double"),
    ],
)
def test_a_binary_type_is_widened_only_if_it_would_round_the_result(
    tmp_path, ply_type, dtype, offset, expected_type
):
    header = format_ply_header("binary_big_endian", face_count=1).replace("float", ply_type)
    body = (2 * CORNERS).astype(dtype).tobytes() + struct.pack(">B3i", 3, 0, 1, 2)
    content = transform_mesh_file(
        path := write_file(tmp_path / "a.ply", header.encode() + body), lambda x: x + offset
    )
    assert content.count(f"property {expected_type} ".encode()) == 3
    vertices = trimesh.load(path, process=False).vertices
    np.testing.assert_allclose(vertices, 2 * CORNERS + offset, rtol=0, atol=1e-6)


@pytest.mark.parametrize("file_type", ["stl", "stl_ascii"])
def test_stl_is_welded_and_written_with_new_corners_and_normals(tmp_path, file_type):
    sphere = trimesh.creation.icosphere(1)
    content = sphere.export(file_type=file_type)
    # Some programs start a binary header with the text format's keyword.
    content = b"solid" + content[5:] if file_type == "stl" else content.encode()
    mesh, _ = read_mesh(path := write_file(tmp_path / "a.STL", content))
    assert (len(mesh.vertices), is_generated_file(path)) == (len(sphere.vertices), False)
    transform_mesh_file(path, lambda x: x * [1, 2, 3])
    expected = sphere.copy().apply_scale([1, 2, 3])
    with path.open("rb") as file:
        result = trimesh.exchange.stl.load_stl(file)
    np.testing.assert_allclose(result["vertices"], expected.triangles.reshape(-1, 3), atol=1e-6)
    np.testing.assert_allclose(result["face_normals"], expected.face_normals, atol=1e-5)
    assert is_generated_file(path)
    with pytest.raises(InputError, match=r"a\.STL: truncated"):
        read_mesh(write_file(path, content[:-60]))


def test_copies_in_two_formats_are_in_the_same_split(tmp_path):
    for index in range(5):
        mesh = trimesh.creation.icosphere(1).apply_scale([1, 1 + index, 3])
        for suffix in ("ply", "stl"):
            mesh.export(tmp_path / f"{index}.{suffix}")
    config = denoise_mesh.defaults()
    config.memory.mesh = str(tmp_path)
    train_files, evaluation_files, *_ = denoise_mesh.RECIPE.load_dataset(config, None)
    assert (len(train_files), len(evaluation_files)) == (8, 2)
    assert len({source_file.stem for source_file in evaluation_files}) == 1
