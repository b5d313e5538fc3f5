"""Fine-tuning a pretrained GPT-2 on raw text with LoRA, through keras-hub and run.fit."""

import textwrap
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf

import shardpoint
from examples.text import english

FETCHED = Path(__file__).resolve().parents[1] / ".tools/distilgpt2"  # by `make gpt2`


def train(
    run: shardpoint.Run,
    preset: str = "",
    epochs: int = 2,
    passages: int = 160,
    tokens: int = 48,
    batch_size: int = 8,
    learning_rate: float = 2e-3,
) -> None:
    """`preset` is any that keras-hub takes, such as hf://distilbert/distilgpt2."""
    if not preset and not FETCHED.exists():
        raise shardpoint.ShardpointError("the model has not been fetched. Run `make gpt2`, or set params.preset")
    preset = preset or str(FETCHED)
    text = tf.data.Dataset.from_tensor_slices(textwrap.wrap(english(), 4 * tokens)[:passages])
    held_out = 2 * batch_size
    with run.strategy.scope():
        preprocessor = keras_hub.models.GPT2CausalLMPreprocessor.from_preset(preset, sequence_length=tokens)
        model = keras_hub.models.GPT2CausalLM.from_preset(preset, preprocessor=preprocessor)
        model.backbone.enable_lora(rank=4)
        model.compile(
            optimizer=keras.optimizers.AdamW(learning_rate, global_clipnorm=1.0),
            loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            weighted_metrics=["accuracy"],
        )
    run.fit(
        model,
        text.skip(held_out).shuffle(passages).batch(batch_size),
        epochs=epochs,
        validation_data=text.take(held_out).batch(batch_size),
    )
