"""Keras's layers, and their gradients, give on three replicas what they give on the whole batch."""

import keras
import numpy as np
import pytest
from keras import layers

from shardpoint.split import cost
from shardpoint.split.function import Input, SplitFunction
from tests.support.tensorflow import mirrored, tf

ROWS, STEPS, IMAGE, VOLUME = (6,), (4, 6), (6, 6, 3), (4, 4, 4, 2)
UNIT = {"value_range": (0, 1)}
# A name, the shape of an example, and the arguments. None of these may need the whole batch.
BY_EXAMPLE = [
    *((name, STEPS) for name in ("PReLU", "ELU", "Softmax", "UnitNormalization", "RMSNormalization")),
    *((name, STEPS) for name in ("GlobalMaxPooling1D", "UpSampling1D", "Cropping1D", "ZeroPadding1D")),
    *((name, IMAGE) for name in ("GlobalAveragePooling2D", "UpSampling2D", "BatchNormalization", "LayerNormalization")),
    *((name, STEPS, 0.3) for name in ("AlphaDropout", "GaussianDropout")),
    *((name, STEPS, 3) for name in ("GRU", "LSTM", "SimpleRNN")),
    *((name, STEPS, 2, 2) for name in ("Conv1DTranspose", "SeparableConv1D")),
    ("Dropout", STEPS, 0.3, {"dtype": "mixed_bfloat16"}),
    ("GaussianNoise", ROWS, 0.3, {"dtype": "mixed_float16"}),
    ("BatchNormalization", STEPS, {"synchronized": True}),
    ("GroupNormalization", IMAGE, 3),
    ("EinsumDense", STEPS, "abc,cd->abd", (4, 2)),
    ("RepeatVector", ROWS, 2),
    ("Permute", STEPS, (2, 1)),
    ("Conv2D", IMAGE, 2, 2, {"dilation_rate": 2}),
    ("Conv2DTranspose", IMAGE, 2, 3, 2),
    ("DepthwiseConv2D", IMAGE, 2),
    ("AveragePooling2D", IMAGE, 2),
    ("Conv3D", VOLUME, 2, 2),
    ("MaxPooling3D", VOLUME),
    ("ConvLSTM1D", IMAGE, 2, 2),
    ("Resizing", IMAGE, 4, 9),
    ("CenterCrop", IMAGE, 4, 4),
]
OTHERS = [
    *((name, IMAGE, 0.3) for name in ("RandomZoom", "RandomContrast", "RandomBrightness", "RandomGrayscale")),
    *((name, IMAGE, 0.3, UNIT) for name in ("RandomHue", "RandomSaturation", "RandomSharpness", "RandomInvert")),
    *((name, IMAGE) for name in ("MixUp", "CutMix", "RandomErasing", "AutoContrast", "RandomPerspective")),
    ("RandomTranslation", IMAGE, 0.2, 0.2),
    ("RandomShear", IMAGE, 0.2, 0.2),
    ("RandomCrop", IMAGE, 4, 4),
    ("RandomGaussianBlur", IMAGE),
    ("MelSpectrogram", (32,), 8, 4, {"num_mel_bins": 3}),
    ("TimeDistributed", STEPS, lambda: layers.Dense(2)),
    ("Attention", (2, *STEPS)),
    ("AdditiveAttention", (2, *STEPS)),
]


@pytest.mark.soak
@pytest.mark.parametrize("length", [7, None])
@pytest.mark.parametrize("case", [*BY_EXAMPLE, *OTHERS], ids=lambda case: case[0])
def test_a_layer_and_its_gradients_are_those_of_the_whole_batch(case, length):
    name, shape, *arguments = case
    options = arguments.pop() if arguments and isinstance(arguments[-1], dict) else {}
    keras.utils.set_random_seed(0)
    layer = getattr(layers, name)(*(one() if callable(one) else one for one in arguments), **options)
    given = (lambda x: tf.unstack(x, axis=1)) if "Attention" in name else lambda x: tf.cast(x, layer.compute_dtype)
    x = np.random.default_rng(0).uniform(size=(7, *shape)).astype(np.float32)
    layer(given(x))
    weights, state = (
        [tf.identity(one) for one in some] for some in (layer.trainable_variables, layer.non_trainable_variables)
    )
    mode = {"training": True} if layer._call_has_training_arg else {}

    def step(x):
        shift = tf.zeros(shape[-1])
        with tf.GradientTape() as tape:
            tape.watch([shift, weights])
            found, changed = layer.stateless_call(weights, state, given(x + shift if case in BY_EXAMPLE else x), **mode)
            loss = tf.reduce_sum(tf.sin(3 * tf.cast(found, tf.float32)))
        return [loss, *changed, *(one for one in tape.gradient(loss, [shift, *weights]) if one is not None)]

    traced = tf.function(step, autograph=False).get_concrete_function(tf.TensorSpec([length, *shape]))
    split = SplitFunction(traced, {}, [Input(0, True)], mirrored(3), compiles=False)
    shares = [[tf.constant(share)] for share in np.array_split(x, 3)]
    for found, expected in zip(split(shares, [7]), traced(tf.constant(x)), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)
    assert case in OTHERS or cost.unsplit(split.plan, {split.counts[0]: 7}) is None
    tf.random.set_seed(None)
