"""Keras's own methods see a sharded table whole, also on one worker alone."""

from types import SimpleNamespace

import keras
import numpy as np
import pytest

from tests.programs import whole
from tests.support.alone import train


def predictions(model):
    return model.predict(np.arange(11), verbose=0)


def test_files_predictions_and_the_best_weights_are_a_lone_workers_through_a_resize(project, tmp_path, monkeypatch):
    expected = {}
    notes = SimpleNamespace(write=lambda kind, values: expected.update({kind: values}))
    monkeypatch.setattr(whole, "Notes", lambda run, out: notes)
    train(lambda run: whole.like_any_model(run, str(tmp_path)), tmp_path / "alone")
    assert expected["best"] == expected["epoch 1"] != expected["epoch 3"]

    run = project("whole:like_any_model", steps=2, workers={"count": 3})
    run.run()
    run.run("steps=3", "workers.count=2")
    for kind, values in expected.items():
        np.testing.assert_allclose(run.notes(kind)[-1]["values"], values, atol=1e-6, err_msg=kind)
    for epoch in (1, 3):
        loaded = keras.models.load_model(run.out / f"epoch-{epoch}.keras")
        np.testing.assert_allclose(predictions(loaded), expected[f"epoch {epoch}"], atol=1e-6)
    alone = keras.models.load_model(tmp_path / "epoch-3.keras")
    for found, slot in zip(loaded.optimizer.variables, alone.optimizer.variables, strict=True):
        np.testing.assert_allclose(found, slot, atol=1e-6)
    (served := whole.make_model(None)).load_weights(run.out / "best.weights.h5")
    np.testing.assert_allclose(predictions(served), expected["best"], atol=1e-6)


@pytest.mark.soak
def test_parts_of_different_moments_are_never_put_together(project):
    assert "worker 1 has gone on and assigned its part" in project("whole:overtaken", steps=1).run(code=2)
