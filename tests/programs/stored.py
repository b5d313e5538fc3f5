"""The programs that wrote tests/stored."""

import keras


def listed_layers(names=("first", "second (b)")):
    """Gives a model whose layers TensorFlow does not see, so that only the manifest has their names."""
    model = keras.Model()
    model.parts = [keras.layers.Dense(2, name=name, kernel_initializer="ones") for name in names]
    for layer in model.parts:
        layer.build((1, 2))
    model.built = True
    return model
