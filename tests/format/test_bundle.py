"""Stock TensorFlow is the oracle: it reads what we write, and we read what it wrote."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpoint
from shardpoint.format.dtypes import DTYPES, ENCODED
from shardpoint.format.slices import Slice
from shardpoint.runs.locations import locate
from shardpoint.runs.reader import open_folder
from tests.support.arrays import save, start
from tests.support.backends import intercepted
from tests.support.servers import ROOT
from tests.support.tensorflow import knows_dtype, saved, tf

PLAIN = [name for name in DTYPES if name not in ENCODED and name[0] != "q"]
OTHERS = ROOT.parent / "shared" / "checkpoints"


def random_bits(dtype, shape):
    """NaN payloads among them."""
    numpy = DTYPES[dtype].numpy
    limit = 2 if dtype == "bool" else 4 if dtype[-4:] in ("int2", "int4") or dtype.startswith("float4") else 256
    return (
        np.random.default_rng(1)
        .integers(0, limit, int(np.prod(shape)) * numpy.itemsize, np.uint8)
        .view(numpy)
        .reshape(shape)
    )


def stock_read(prefix, key, dtype):
    return tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[key], shape_and_slices=[""], dtypes=[DTYPES[dtype].number]
    )[0]


def test_tensorflow_reads_what_three_workers_wrote_in_slices(tmp_path):
    common = [name for name in PLAIN if DTYPES[name].number < 26]
    arrays = {f"{dtype}{shape}": random_bits(dtype, shape) for dtype in common for shape in [(), (0, 3), (1, 90, 70)]}
    arrays["long"] = random_bits("float32", (700_001,))
    save(start(tmp_path)[0], 1, arrays, workers=3)
    bundle = locate(tmp_path).reader
    assert len(bundle.tensors["long"].pieces) > 1
    for key, array in arrays.items():
        assert stock_read(bundle.files.url, key, array.dtype.name).numpy().tobytes() == array.tobytes(), key
        assert bundle.read(key).tobytes() == array.tobytes(), key


@pytest.mark.parametrize("dtype", [name for name in PLAIN if DTYPES[name].number < 26])
def test_only_what_tensorflow_reads_in_slices_is_cut(tmp_path, dtype):
    array = random_bits(dtype, (300, 100))
    save(start(tmp_path)[0], 1, {"x": array}, workers=3)
    bundle = locate(tmp_path).reader
    assert len(bundle.tensors["x"].pieces) == (3 if DTYPES[dtype].sliceable else 1)
    assert stock_read(bundle.files.url, "x", dtype).numpy().tobytes() == array.tobytes()


def test_every_dtype_of_variable_comes_back_bit_for_bit(tmp_path):
    def variables(fill):
        made = {
            f"{d}{len(s)}": tf.Variable(fill(random_bits(d, s)))
            for d in PLAIN
            if "fnuz" not in d and knows_dtype(d)
            for s in [(), (0,), (300, 250)]
        }
        made["quantized"] = tf.Variable(tf.bitcast(fill(random_bits("int8", (5,))), tf.qint8))
        return made

    before, after = variables(np.copy), variables(np.zeros_like)
    before |= {
        "text": tf.Variable([[b"", b"a\0"], ["é".encode(), b"x" * 70_000]]),
        "grown": tf.Variable([1, 2, 3], shape=[None]),
    }
    after |= {"text": tf.Variable([[b""] * 2] * 2), "grown": tf.Variable([0], shape=[None])}
    prefix = saved(tmp_path, before)
    shardpoint.restore(after, tmp_path).assert_consumed()
    for name, variable in before.items():
        expected, found = (np.asarray(v.numpy()) for v in (variable, after[name]))
        assert found.tolist() == expected.tolist() if name == "text" else found.tobytes() == expected.tobytes(), name
    assert tf.train.load_variable(prefix, "text/.ATTRIBUTES/VARIABLE_VALUE").tolist() == before["text"].numpy().tolist()


@pytest.mark.soak
def test_a_tensor_over_two_gibibytes(tmp_path):
    variable = tf.Variable(tf.range((1 << 29) + 7, dtype=tf.int32))
    prefix = saved(tmp_path, {"v": variable})
    for restore in (
        lambda: shardpoint.restore({"v": variable}, tmp_path),
        lambda: tf.train.Checkpoint(v=variable).restore(prefix),
    ):
        variable.assign(tf.zeros_like(variable))
        restore().assert_consumed()
        assert tf.reduce_all(variable == tf.range((1 << 29) + 7, dtype=tf.int32))


@pytest.mark.skipif(not OTHERS.exists(), reason="the checkpoints that others wrote are not here")
@pytest.mark.parametrize("folder", ["keras-object-graph", "estimator-by-name", "estimator-two-files", "snappy-index"])
def test_checkpoints_of_old_tensorflow_versions(folder):
    stock = tf.train.load_checkpoint(str(next((OTHERS / folder).glob("*.index")).with_suffix("")))
    ours = shardpoint.open_checkpoint(OTHERS / folder)
    assert set(ours) == set(stock.get_variable_to_shape_map())
    for key, array in ours.items():
        np.testing.assert_array_equal(array[...], np.asarray(stock.get_tensor(key), array.dtype))


@pytest.fixture(scope="module")
def cut_by_columns(tmp_path_factory):
    array, prefix = (
        np.arange(103 * 6 * 5, dtype=np.float32).reshape(103, 6, 5),
        str(tmp_path_factory.mktemp("cut") / "x"),
    )
    specs = ["103 6 5 -:0,2:-", "103 6 5 0,70:2,4:-", "103 6 5 70,33:2,4:-"]
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=["x"] * 3,
        shape_and_slices=specs,
        tensors=[array[:, :2], array[:70, 2:], array[70:, 2:]],
    )
    return array, shardpoint.open_checkpoint(prefix)["x"]


@settings(max_examples=150)
@given(st.lists(st.slices(6) | st.slices(103) | st.integers(-5, 4), max_size=3), st.booleans())
def test_indexing_reads_what_numpy_would(cut_by_columns, index, dots):
    array, lazy = cut_by_columns
    index = (..., *index) if dots else tuple(index)
    np.testing.assert_array_equal(lazy[index], array[index], strict=True)


def test_a_range_costs_its_blocks_and_no_more(tmp_path):
    array = random_bits("int32", (3000, 1000))
    writer, _ = start(tmp_path)
    kept = save(writer, 1, {"x": array}, workers=1)
    sizes = []
    store = intercepted(writer.store, lambda name, args, call: (name == "open" and sizes.append(args[2]), call())[1])
    bundle = open_folder(store, kept.folder)
    sizes.clear()
    np.testing.assert_array_equal(bundle.read("x", Slice((1000, 0), (100, 1000))), array[1000:1100])
    assert sum(sizes) == 2 << 20
