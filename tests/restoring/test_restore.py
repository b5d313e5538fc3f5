"""Strictness, restore on creation, and checkpoints from elsewhere."""

import numpy as np
import pytest

import shardpoint
from shardpoint.errors import MismatchError
from tests.support.tensorflow import bits, mirrored, saved, tf


def module(**values):
    made = tf.Module()
    for name, value in values.items():
        setattr(made, name, tf.Variable(value))
    return made


@pytest.mark.parametrize(("sixth", "cause"), [([0.0] * 3, r"float32\[3\]"), ([0, 0], r"int32\[2\]")])
def test_one_misfit_names_both_sides_and_changes_nothing(tmp_path, sixth, cause):
    saved(tmp_path, {"v": [tf.Variable([1.0, 2.0]) for _ in range(8)]})
    variables = [tf.Variable(sixth if n == 5 else [0.0, 0.0]) for n in range(8)]
    with pytest.raises(
        MismatchError, match=rf"v/5 is {cause}, but the stored v/5 is float32\[2\]\nNo variable was changed"
    ):
        shardpoint.restore({"v": variables}, tmp_path, partial=True)
    assert not any(variable.numpy().any() for variable in variables)


def test_an_unmatched_variable_is_an_error_unless_partial(tmp_path):
    saved(tmp_path, module(a=1.0, gone=2.0))
    root = module(a=0.0, b=0.0)
    with pytest.raises(MismatchError, match="b has no stored value\nStored, and not matched:\n  gone"):
        shardpoint.restore(root, tmp_path)
    status = shardpoint.restore(root, tmp_path, partial=True).assert_nontrivial_match()
    assert (status.restored, status.unused, status.unrestored) == (["a"], ["gone"], ["b"])
    with pytest.raises(AssertionError) as caught:
        status.assert_existing_objects_matched()
    assert isinstance(caught.value, shardpoint.ShardpointError)
    with pytest.raises(MismatchError, match="nothing matches"):
        shardpoint.restore(module(z=0.0), tmp_path, partial=True)


def test_the_later_of_two_pending_restores_wins(tmp_path):
    root = tf.Module()
    shardpoint.restore(root, saved(tmp_path / "a", {"part": module(both=1.0, first=1.0)}))
    shardpoint.restore(root, saved(tmp_path / "b", {"part": module(both=2.0, second=2.0)}))
    root.part = module(both=0.0, first=0.0)
    root.part.second = tf.Variable(0.0)
    assert [float(v) for v in (root.part.both, root.part.first, root.part.second)] == [2, 1, 2]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_variable_that_a_function_makes_on_its_first_call(tmp_path, replicas):
    root, strategy = tf.Module(), mirrored(replicas)
    status = shardpoint.restore(root, saved(tmp_path, module(v=7.0)))

    def double():
        if not hasattr(root, "v"):
            root.v = tf.Variable(tf.zeros(()))
        return 2 * root.v

    assert strategy.experimental_local_results(tf.function(lambda: strategy.run(double))()) == (14,) * replicas
    status.assert_consumed()


def test_a_template(tmp_path):
    def template(value):
        return tf.compat.v1.make_template(
            "t", lambda: tf.compat.v1.get_variable("v", initializer=value, use_resource=True)
        )

    before, after = template(3.0), template(0.0)
    before()
    status = shardpoint.restore({"t": after}, saved(tmp_path, {"t": before}))
    assert float(after()) == 3
    status.assert_consumed()


def test_a_traced_function_sees_restored_values(tmp_path):
    root = module(v=[0.0] * 50_000)
    total = tf.function(lambda: tf.reduce_sum(root.v))
    total()
    shardpoint.restore(root, saved(tmp_path, module(v=[1.0] * 50_000)))
    assert total() == 50_000


@pytest.fixture(scope="module")
def by_name(tmp_path_factory):
    v1, prefix = tf.compat.v1, str(tmp_path_factory.mktemp("saver") / "model.ckpt")
    with tf.Graph().as_default(), v1.Session() as session:
        v1.get_variable("scope/bias", initializer=[1.0, 2.0])
        table = v1.get_variable("table", (5, 2), partitioner=v1.fixed_size_partitioner(2))
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, prefix, 12), session.run(table.as_tensor())


def test_a_savers_checkpoint_is_restored_by_name_from_s3(by_name, bucket):
    prefix, table = by_name
    bucket.fs.put(prefix.rpartition("/")[0], f"{bucket.name}/old", recursive=True)
    root = tf.Module()
    root.anything = tf.Variable([0.0, 0.0], name="scope/bias")
    status = shardpoint.restore(root, f"{bucket.url}/old", storage_options=bucket.options)
    root.later = tf.Variable(tf.zeros((5, 2)), name="table")
    assert root.anything.numpy().tolist() == [1, 2]
    np.testing.assert_array_equal(root.later, table)
    assert status.assert_consumed().step is None


def test_rules_and_partitions_by_name(by_name):
    prefix, table = by_name
    parts = [tf.Variable(tf.zeros((5, 1))) for _ in range(2)]
    for column, part in enumerate(parts):
        part._set_save_slice_info(tf.Variable.SaveSliceInfo("table", [5, 2], [0, column], [5, 1]))
    bias = tf.Variable([0.0, 0.0], name="new/bias")
    shardpoint.restore({"parts": parts, "b": bias}, prefix, rename={"scope": "new"}).assert_consumed()
    np.testing.assert_array_equal(tf.concat(parts, 1), table)
    assert bias.numpy().tolist() == [1, 2]
    assert shardpoint.restore({"parts": parts, "b": bias}, prefix, include=["tab*"]).unused == ["scope/bias"]
    with pytest.raises(shardpoint.ShardpointError, match="scpoe"):
        shardpoint.restore({"parts": parts, "b": bias}, prefix, rename={"scpoe": "new"})


def test_graph_mode_writes_what_we_read_and_reads_what_we_write(tmp_path):
    ours = saved(tmp_path / "ours", {"v": tf.Variable([4.0])})
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        root = tf.train.Checkpoint(v=tf.Variable([0.0]))
        root.restore(ours).assert_consumed().run_restore_ops(session)
        session.run(root.v.assign_add([1.0]))
        theirs = root.write(str(tmp_path / "theirs"))
    variable = tf.Variable([0.0])
    shardpoint.restore({"v": variable}, theirs).assert_consumed()
    assert variable.numpy() == [5]


def test_any_trackable_can_be_the_root(tmp_path):
    before, after = module(v=3.0), module(v=0.0)
    tf.train.Checkpoint(after).restore(saved(tmp_path / "run", before)).assert_consumed()
    assert bits([after.v]) == bits([before.v])
    assert tf.train.latest_checkpoint(tmp_path / "run") == shardpoint.checkpoints(tmp_path / "run")[0].prefix
    last = module(v=0.0)
    shardpoint.restore(tf.train.Checkpoint(last), tf.train.Checkpoint(after).save(tmp_path / "x")).assert_consumed()
    assert float(last.v) == 3
