import os
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from safetensors.numpy import save_file

from ogive.checkpoints import file as checkpoint
from ogive.checkpoints.file import read_checkpoint, write_checkpoint
from ogive.core.errors import OgiveError

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")

keys = st.text(max_size=5) | st.sampled_from(["observation['a/b']", "__metadata__", '"', "tree"])
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**200), 2**200)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)
arrays = hnp.arrays(
    st.sampled_from(["bool", "uint8", "int16", "uint32", "int64", "float16", "float32", "float64"]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
)
nodes = st.recursive(
    arrays | json_values, lambda inner: st.dictionaries(keys, inner, max_size=3), max_leaves=6
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "agent [1].ogive"


def assert_trees_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_trees_equal(actual[key], expected[key])
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable
    else:
        assert repr(actual) == repr(expected)


def save_in_subprocess(path, setup_code):
    script = f"""
import os, resource, signal, sys, pathlib, numpy
from ogive.checkpoints.file import write_checkpoint
def die(*_): os.kill(os.getpid(), signal.SIGKILL)
{setup_code}
write_checkpoint(pathlib.Path(sys.argv[1]), {{"age": "new", "weights": numpy.ones(100_000)}})
"""
    return subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)


@given(tree=st.dictionaries(keys, nodes, max_size=4))
def test_tree_round_trips(tmp_path_factory, tree):
    path = tmp_path_factory.getbasetemp() / "made" / "on" / "demand.ogive"
    write_checkpoint(path, tree)
    assert_trees_equal(read_checkpoint(path), tree)


def test_keys_that_look_like_paths_do_not_collide(path):
    tree = {"a/b": np.array(1), "a.b": np.array(2), "a": {"b": np.array(3)}}
    write_checkpoint(path, tree)
    assert_trees_equal(read_checkpoint(path), tree)


def test_arrays_round_trip_in_any_memory_layout(path):
    grid = np.arange(12).reshape(3, 4)
    tree = {
        "transposed": grid.T,
        "strided": grid[::-1, ::2],
        "broadcast": np.broadcast_to(grid, (2, 3, 4)),
        "big-endian": grid.astype(">f4"),
        "scalar": np.float32(0.1),
    }
    write_checkpoint(path, tree)
    np.testing.assert_equal(read_checkpoint(path), tree)


def test_non_string_key_is_rejected(path):
    with pytest.raises(TypeError, match="must be text"):
        write_checkpoint(path, {"by_actor": {0: 1.5}})


def test_write_does_not_copy_large_array(path):
    frames = np.ones((8, 1024, 1024), np.uint8)
    tracemalloc.start()
    write_checkpoint(path, {"frames": frames})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < frames.nbytes / 4


def test_skipped_keys_are_not_read(path):
    write_checkpoint(path, {"steps": 3, "replay": {"frames": np.full(8, ord("x"), np.uint8)}})
    path.write_bytes(path.read_bytes().replace(b"xxxxxxxx", b"xxxxxxxy"))
    assert read_checkpoint(path, skip={"replay"}) == {"steps": 3}
    with pytest.raises(OgiveError, match=r"damaged.*frames"):
        read_checkpoint(path)


@posix_only
def test_permissions_follow_umask(path):
    before = os.umask(0o027)
    try:
        write_checkpoint(path, {})
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640


def test_missing_file_is_reported(path):
    with pytest.raises(OgiveError, match="does not exist"):
        read_checkpoint(path)


def test_directory_is_rejected_for_read_and_write(path):
    path.mkdir()
    with pytest.raises(OgiveError, match="Cannot read"):
        read_checkpoint(path)
    with pytest.raises(OgiveError, match="Cannot write"):
        write_checkpoint(path, {})
    assert list(path.parent.iterdir()) == [path]


def test_truncation_at_any_offset_is_detected(path):
    write_checkpoint(path, {"weights": np.ones(4)})
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(OgiveError, match="damaged: it is truncated"):
            read_checkpoint(path)


def test_bit_flip_at_any_offset_is_detected(path):
    write_checkpoint(path, {"steps": 1000, "weights": np.ones((2, 3), np.float32)})
    content = path.read_bytes()
    for offset, byte in enumerate(content):
        path.write_bytes(content[:offset] + bytes([byte ^ 1]) + content[offset + 1 :])
        with pytest.raises(OgiveError):
            read_checkpoint(path)


@pytest.mark.parametrize(("old", "new"), [(b"F32", b"I32"), (b"[2,3]", b"[3,2]")])
def test_checksum_covers_dtype_and_shape(path, old, new):
    write_checkpoint(path, {"weights": np.ones((2, 3), np.float32)})
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(OgiveError, match="fails its checksum"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    "create_file",
    [
        lambda path: path.write_text("hello\n"),
        lambda path: path.write_text("gamma: 0.99\n" * 20),
        lambda path: save_file({"weights": np.ones(3)}, path),
        lambda path: save_file({"weights": np.ones(3)}, path, {"format": "pt"}),
    ],
)
def test_foreign_file_format_is_reported(path, create_file):
    create_file(path)
    with pytest.raises(OgiveError, match="not an Ogive checkpoint"):
        read_checkpoint(path)


def test_zip_file_error_mentions_stable_baselines3(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", "{}")
    with pytest.raises(OgiveError, match=r"not an Ogive checkpoint.*Stable-Baselines3"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("version", "message"), [(checkpoint.FORMAT_VERSION + 1, "newer format,"), (0, "wrote format")]
)
def test_unsupported_format_version_is_reported(path, version, message):
    save_file({}, path, {"ogive.format": str(version)})
    with pytest.raises(OgiveError, match=f"{message} version {version}"):
        read_checkpoint(path)


@posix_only
def test_killed_save_is_atomic_and_temporary_files_do_not_accumulate(path):
    write_checkpoint(path, {"age": "old"})
    # The kernel terminates the process in the middle of the array, as abruptly as SIGKILL.
    mid_write = (
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL);"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    )
    before_rename = "os.fsync = die"
    after_rename = "rename = os.replace; os.replace = lambda *paths: die(rename(*paths))"
    for kill_code, signal_number, expected_age in [
        (mid_write, signal.SIGXFSZ, "old"),
        (before_rename, signal.SIGKILL, "old"),
        (after_rename, signal.SIGKILL, "new"),
    ]:
        assert save_in_subprocess(path, kill_code).returncode == -signal_number
        assert read_checkpoint(path)["age"] == expected_age
        assert len(list(path.parent.iterdir())) == 2
    write_checkpoint(path, {})
    assert list(path.parent.iterdir()) == [path]


@posix_only
def test_failed_write_keeps_old_file_and_cleans_up(path):
    write_checkpoint(path, {"age": "old"})
    child = save_in_subprocess(path, "resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)")
    assert f"OgiveError: Cannot write {path}" in child.stderr
    assert read_checkpoint(path) == {"age": "old"}
    assert list(path.parent.iterdir()) == [path]
