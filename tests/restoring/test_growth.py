"""With `grow`, each row follows its token. Where it is not known which rows those are, the restore is refused."""

import keras
import numpy as np
import pytest
import tf_keras

import shardpoint
from shardpoint.errors import MismatchError
from tests.programs.stored import day_of_tokens
from tests.support.servers import ROOT
from tests.support.tensorflow import bits, saved, tf

layers = keras.layers
DAYS = {"appended": ("abc", "abcde"), "mixed": ("abcd", "ecfab"), "reordered": ("abc", "cab"), "shrunk": ("abcd", "db")}


def lookup(tokens, **options):
    return layers.StringLookup(vocabulary=list(tokens), **options)


def functional(tokens, table=layers.Embedding, rows=None):
    ids = keras.Input((), dtype="string")
    return keras.Model(ids, layers.Dense(2)(table(rows or len(tokens) + 1, 6)(lookup(tokens)(ids))))


class Subclassed(keras.Model):
    def __init__(self, tokens, rows=None, other=None):
        super().__init__()
        self.other = other
        self.table, self.lookup = layers.Embedding(rows or len(tokens) + 1, 6), lookup(tokens)
        self(tf.constant(["a"]))

    def call(self, tokens):
        return self.table(self.lookup(tokens))


class OwnWeight(keras.Model):
    def __init__(self, tokens):
        super().__init__()
        self.rows, self.lookup = self.add_weight((len(tokens) + 1, 6)), lookup(tokens)

    def call(self, tokens):
        return tf.gather(self.rows, self.lookup(tokens))


def adapted(tokens):
    text = layers.TextVectorization(output_sequence_length=1)
    text.adapt([token for place, token in enumerate(tokens) for _ in range(9 - place)])
    return keras.Sequential([keras.Input((), dtype="string"), text, layers.Embedding(20, 6)])


def beside(other):
    """Gives a model with a table that follows the tokens, and another branch."""

    def make(tokens):
        text = keras.Input((), dtype="string")
        ids = lookup(tokens)(text)
        return keras.Model(text, layers.Embedding(len(tokens) + 1, 6)(ids) + other(text, ids, len(tokens) + 1))

    return make


def hashed(text, ids, size):
    return layers.Embedding(4, 1)(layers.Hashing(4)(text))


def wide(text, ids, size):
    return layers.Dense(1)(layers.CategoryEncoding(size, "one_hot")(ids))


def with_lora(*shape):
    table = layers.Embedding(*shape, lora_rank=1)
    table.build()
    table.lora_embeddings_b.assign(np.ones((1, shape[1])))
    return table


def masked(tokens):
    text = keras.Input((), dtype="string")
    ids = lookup(tokens, mask_token="")(layers.Reshape((1,))(text))
    return keras.Model(
        text, layers.Dense(2)(layers.GlobalAveragePooling1D()(layers.Embedding(20, 6, mask_zero=True)(ids)))
    )


class Tower(keras.Model):
    """A graph shows one use of its lookup layer, and not the other."""

    def __init__(self, tokens):
        super().__init__()
        self.tower, self.bias = functional(tokens), layers.Embedding(len(tokens) + 1, 1)
        self(tf.constant(["a"]))

    def call(self, tokens):
        return self.tower(tokens) + self.bias(self.tower.layers[1](tokens))


def as_wide(tokens):
    hidden = [layers.Dense(20), layers.Dense(1)]
    for layer, width in zip(hidden, (6, 20), strict=True):
        layer.build((None, width))
    return Subclassed(tokens, 20, hidden)


MODELS = {
    "a tower and a bias": Tower,
    "a hidden layer as wide as the table is long": as_wide,
    "beside a hashed table": beside(hashed),
    "wide and deep": beside(wide),
    "with LoRA": lambda tokens: functional(tokens, with_lora),
    "masked": masked,
    "functional": functional,
    "sharded": lambda tokens: functional(tokens, lambda *shape: shardpoint.ShardedEmbedding(None, *shape)),
    "with room to spare": lambda tokens: functional(tokens, rows=50),
    "subclassed": Subclassed,
    "subclassed, with room to spare": lambda tokens: Subclassed(tokens, 50),
    "a weight of its own": OwnWeight,
    "adapted": adapted,
    "one-hot": lambda tokens: keras.Sequential(
        [keras.Input((), dtype="string"), lookup(tokens, output_mode="one_hot"), layers.Dense(6)]
    ),
}


@pytest.mark.parametrize(("before", "now"), DAYS.values(), ids=DAYS)
@pytest.mark.parametrize("kind", MODELS)
def test_each_token_keeps_its_output_and_a_new_one_its_fresh_row(tmp_path, kind, before, now):
    stored, model = MODELS[kind](before), MODELS[kind](now)
    kept, added = [*sorted(set(before) & set(now)), "unknown"], len(set(now) - set(before))
    table = np.argmax([one.size * one.shape[-1:].count(6) for one in model.get_weights()])
    fresh = model.get_weights()[table]
    status = shardpoint.restore({"model": model}, saved(tmp_path, {"model": stored}), grow=True)
    np.testing.assert_allclose(model(tf.constant(kept)), stored(tf.constant(kept)), atol=1e-7)
    unchanged = (model.get_weights()[table] == fresh).all(axis=1)
    assert len(fresh) >= 20 or unchanged.sum() == added
    assert f" tokens kept, {added} added and {len(set(before) - set(now))} dropped" in str(status)
    assert kind in ("adapted", "masked") or f"{len(kept)} tokens kept" in str(status)


@pytest.mark.parametrize("is_built", [True, False])
def test_slots_follow_their_rows(tmp_path, is_built):
    stored, model = functional("abc"), functional("cdab")
    for one in (stored, model):
        one.compile("adam", "mse")
    stored.train_on_batch(tf.constant(list("abbc")), np.ones((4, 2)))
    if is_built:
        model.optimizer.build(model.trainable_variables)
    shardpoint.restore({"model": model}, saved(tmp_path, {"model": stored}), grow=True)
    model.optimizer.build(model.trainable_variables)
    for before, now in zip(stored.optimizer.variables[2:4], model.optimizer.variables[2:4], strict=True):
        assert (now.numpy() == before.numpy()[[0, 3, 0, 1, 2]]).all()
        assert before.numpy()[1:].all()


@pytest.mark.parametrize("now", ["cab", "cdab"])
@pytest.mark.parametrize("kind", ["Adafactor", "average", "older"])
def test_other_slots_follow_their_rows_too(tmp_path, kind, now):
    package = tf_keras if kind == "older" else keras

    def compiled(tokens):
        text = package.Input((), dtype="string")
        ids = package.layers.StringLookup(vocabulary=list(tokens))(text)
        model = package.Model(text, package.layers.Embedding(len(tokens) + 1, 2)(ids))
        makers = {"Adafactor": keras.optimizers.Adafactor, "older": tf_keras.optimizers.legacy.Adagrad}
        model.compile(makers[kind]() if kind in makers else keras.optimizers.SGD(use_ema=True), "mse")
        return model

    def slot(model):
        if kind == "older":
            model.optimizer._create_all_weights(model.trainable_variables)
            return model.optimizer.get_slot(model.trainable_variables[0], "accumulator").numpy()
        model.optimizer.built or model.optimizer.build(model.trainable_variables)
        return vars(model.optimizer)["_r" if kind == "Adafactor" else "_model_variables_moving_average"][0].numpy()

    stored, model = compiled("abc"), compiled(now)
    # The gradient is dense, as XLA_CPU has no kernel for the older optimizer's sparse update.
    gradient = tf.reshape(tf.range(8.0), (4, 2))
    stored.optimizer.apply_gradients([(gradient, stored.trainable_variables[0])])
    assert len(np.unique(slot(stored), axis=0)) == 4
    fresh = model.get_weights()[-1][2] if kind == "average" else slot(compiled(now))[2]
    shardpoint.restore({"model": model}, saved(tmp_path, {"model": stored}), grow=True)
    assert (slot(model)[[now.index(token) + 1 for token in "abc"]] == slot(stored)[1:]).all()
    assert "d" not in now or (slot(model)[2] == fresh).all()


@pytest.mark.parametrize("now", ["abcd", "dcab"])
@pytest.mark.parametrize("kind", ["one-hot vectors", "labels"])
def test_a_table_of_raw_ids_beside_another_vocabulary_keeps_its_rows(tmp_path, kind, now):
    def root(tokens):
        text, ids = keras.Input((), dtype="string"), keras.Input((), dtype="int64")
        users = layers.Embedding(100, 2, name="users")(ids)
        if kind == "labels":
            return {"labels": lookup(tokens), "model": keras.Model(ids, layers.Dense(len(tokens) + 1)(users))}
        return {"model": keras.Model([text, ids], users + layers.Dense(2)(lookup(tokens, output_mode="one_hot")(text)))}

    stored, grown = root("abc"), root(now)
    shardpoint.restore(grown, saved(tmp_path, stored), grow=True)
    assert bits(grown["model"].get_layer("users").weights) == bits(stored["model"].get_layer("users").weights)


def joined_columns(text, ids, size):
    columns = [layers.Embedding(size, 1)(ids), layers.CategoryEncoding(size, "one_hot")(ids)]
    return layers.Dense(1)(layers.Concatenate()(columns))


class Late(keras.Model):
    def __init__(self, tokens):
        super().__init__()
        self.lookup, self.dense = lookup(tokens, output_mode="one_hot"), layers.Dense(3)
        if tokens == "abc":
            self(tf.constant(["a"]))

    def call(self, tokens):
        return self.dense(self.lookup(tokens))


def scores(tokens):
    body = functional(tokens, rows=20)
    return keras.Model(body.input, layers.Dense(20)(body.output))


def shifted(tokens):
    text = keras.Input((), dtype="string")
    return keras.Model(text, layers.Embedding(len(tokens) + 2, 2)(lookup(tokens)(text) + 1))


DOUBTS = {
    "shifted ids": (shifted, "dcab", "whether it goes by token"),
    "columns among others": (beside(joined_columns), "cab", "cannot follow them"),
    "more columns among others": (beside(joined_columns), "abcd", r"is float32\[6, 1\], but"),
    "a hash of the ids": (beside(lambda text, ids, size: hashed(ids, ids, size)), "cab", "cannot follow them"),
    "a hash with no graph": (
        lambda tokens: Subclassed(tokens, 4, layers.Hashing(4)),
        "cab",
        "whether it goes by token",
    ),
    "columns with no graph": (
        lambda tokens: Subclassed(tokens, 4, layers.CategoryEncoding(4)),
        "cab",
        "which table must",
    ),
    "scores with room to spare": (scores, "dcab", "whether it goes by token"),
    "not built": (Late, "cab", "Build the model first"),
}


@pytest.mark.parametrize(("make", "now", "message"), DOUBTS.values(), ids=DOUBTS)
def test_a_weight_that_goes_by_token_and_cannot_follow_is_refused(tmp_path, make, now, message):
    with pytest.raises(MismatchError, match=message):
        shardpoint.restore({"model": make(now)}, saved(tmp_path, {"model": make("abc")}), grow=True)


def test_a_lookup_layer_outside_the_model_is_known_by_its_limit(tmp_path):
    def root(tokens):
        model = keras.Sequential([keras.Input((), dtype="int64"), layers.Embedding(50, 2)])
        return {"lookup": lookup(tokens, max_tokens=50), "model": model}

    stored, grown = root("abc"), root("dcab")
    shardpoint.restore(grown, saved(tmp_path, stored), grow=True)
    before, now = (one["model"](one["lookup"](list("abc"))).numpy() for one in (stored, grown))
    assert (before == now).all()


def test_a_table_that_is_left_out_need_not_follow(tmp_path):
    stored, model = functional("abc"), functional("dcab")
    shardpoint.restore({"model": model}, saved(tmp_path, {"model": stored}), grow=True, include=["!model/layers/2"])
    assert bits(model.layers[3].weights) == bits(stored.layers[3].weights)


def test_a_checkpoint_of_tensorflow_has_no_tokens_to_follow(tmp_path):
    prefix = tf.train.Checkpoint(model=functional("abc")).save(str(tmp_path / "stock"))
    with pytest.raises(MismatchError, match="lacks the tokens of"):
        shardpoint.restore({"model": functional("dabc")}, prefix, grow=True)


def test_the_scores_of_tokens_follow_them_too(tmp_path):
    def model(tokens):
        body = functional(tokens)
        return keras.Model(body.input, layers.Dense(len(tokens) + 1, bias_initializer="random_normal")(body.output))

    stored, grown, reordered = model("abc"), model("dcab"), model("cab")
    prefix, tokens = saved(tmp_path, {"model": stored}), tf.constant(["a", "b"])
    expected = stored(tokens).numpy()
    shardpoint.restore({"model": grown}, prefix, grow=True)
    np.testing.assert_allclose(grown(tokens).numpy()[:, [0, 3, 4, 2]], expected, atol=1e-7)
    with pytest.raises(MismatchError, match="not known whether it goes by token"):
        shardpoint.restore({"model": reordered}, prefix, grow=True)


def test_two_vocabularies_of_one_size_are_told_apart_by_the_graph_or_refused(tmp_path):
    def apart(*vocabularies):
        return {"lookups": list(map(lookup, vocabularies)), "tables": [Subclassed("abc").table for _ in vocabularies]}

    def joined(*vocabularies):
        inputs = [keras.Input((), dtype="string") for _ in vocabularies]
        return keras.Model(
            inputs, [layers.Embedding(4, 2)(lookup(v)(x)) for v, x in zip(vocabularies, inputs, strict=True)]
        )

    stored, model, tokens = joined("abc", "abc"), joined("cab", "bca"), [tf.constant(list("abc"))] * 2
    shardpoint.restore(model, saved(tmp_path / "joined", stored), grow=True)
    assert (np.array(model(tokens)) == np.array(stored(tokens))).all()
    root = apart("cab", "bca")
    untouched = bits(root["tables"][0].weights)
    with pytest.raises(MismatchError, match="not known whether the rows"):
        shardpoint.restore(root, saved(tmp_path / "apart", apart("abc", "abc")), grow=True)
    assert bits(root["tables"][0].weights) == untouched


def test_tokens_that_moved_with_no_table_to_follow_them_are_refused(tmp_path):
    def root(tokens):
        return {"lookup": lookup(tokens), "tables": [Subclassed("a", 50).table, Subclassed("a", 60).table]}

    with pytest.raises(MismatchError, match="not known which table must follow"):
        shardpoint.restore(root("cab"), saved(tmp_path, root("abc")), grow=True)


def test_a_table_without_a_vocabulary_grows_at_its_end_and_a_kernel_does_not(tmp_path):
    prefix, table = saved(tmp_path / "table", {"table": tf.Variable(tf.ones((3, 2)))}), tf.Variable(tf.zeros((5, 2)))
    with pytest.raises(MismatchError, match="grow=True"):
        shardpoint.restore({"table": table}, prefix)
    assert "kept 3 rows, and added 2" in str(shardpoint.restore({"table": table}, prefix, grow=True))
    assert table.numpy()[:, 0].tolist() == [1, 1, 1, 0, 0]
    with pytest.raises(MismatchError, match=r"is float32\[2, 2\], but"):
        shardpoint.restore({"table": tf.Variable(tf.zeros((2, 2)))}, prefix, grow=True)
    narrow, wide = (keras.Sequential([keras.Input((n,)), layers.Dense(2)]) for n in (3, 4))
    with pytest.raises(MismatchError, match=r"is float32\[4, 2\], but"):
        shardpoint.restore(wide, saved(tmp_path / "kernel", narrow), grow=True)


def test_without_grow_the_error_names_it(tmp_path):
    prefix = saved(tmp_path, functional("abc"))
    for tokens in ("abcd", "cab"):
        with pytest.raises(MismatchError, match=r"init_from\.grow"):
            shardpoint.restore(functional(tokens), prefix)


def table_of(tokens):
    return keras.Sequential([keras.Input((), dtype="string"), lookup(tokens), layers.Embedding(len(tokens) + 1, 2)])


def test_a_stored_table_fits_keras_embedding_and_can_grow():
    stored, plain, grown = ROOT / "tests/stored/format-1-table", table_of("abc"), day_of_tokens(None, "cdab")
    shardpoint.restore({"model": plain}, stored)
    shardpoint.restore({"model": grown}, stored, grow=True)
    for model in (plain, grown):
        assert model(tf.constant(["?", "a", "b", "c"])).numpy().tolist() == [[n, n] for n in range(4)]
