"""Fine-tuning a pretrained GPT-2 on raw text with LoRA, through keras-hub and run.fit."""

from __future__ import annotations

import textwrap
from pathlib import Path

import keras
import keras_hub
import tensorflow as tf

import shardpoint
from examples.text import english

FETCHED = Path(__file__).resolve().parents[1] / ".tools/distilgpt2"  # by `make gpt2`
TEXT = english()  # a standby does this ahead of time, as it does all at the top level


def passages_of_text(passages: int = 160, tokens: int = 48) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(textwrap.wrap(TEXT[: 4 * tokens * (passages + 1)], 4 * tokens)[:passages])


def build(preset: str = "", tokens: int = 48, learning_rate: float = 2e-3, load_weights: bool = True) -> keras.Model:
    if not preset and not FETCHED.exists():
        raise shardpoint.ShardpointError("the model has not been fetched. Run `make gpt2`, or set params.preset")
    preset = preset or str(FETCHED)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor.from_preset(preset, sequence_length=tokens)
    model = keras_hub.models.GPT2CausalLM.from_preset(preset, preprocessor=preprocessor, load_weights=load_weights)
    model.backbone.enable_lora(rank=4)
    model.compile(
        optimizer=keras.optimizers.AdamW(learning_rate, global_clipnorm=1.0),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        weighted_metrics=["accuracy"],
    )
    return model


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
    with run.strategy.scope():
        model = build(preset, tokens, learning_rate, load_weights=not run.resumed)  # a resume brings them back
    text, held_out = passages_of_text(passages, tokens), 2 * batch_size
    run.fit(
        model,
        text.skip(held_out).shuffle(passages).batch(batch_size),
        epochs=epochs,
        validation_data=text.take(held_out).batch(batch_size),
    )
