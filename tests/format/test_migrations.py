"""What the release stored means the same today. tests/fit/test_stored_fits.py has the callbacks' old forms."""

import pytest

import shardpoint
from shardpoint.runs import weights
from shardpoint.runs.locations import locate
from shardpoint_orchestrator.report import listing
from tests.programs.stored import listed_layers
from tests.support.servers import ROOT
from tests.support.tensorflow import saved


@pytest.fixture(params=["of the release", "of today"])
def location(request, tmp_path):
    if request.param == "of today":
        return saved(tmp_path, {"model": listed_layers()})
    return ROOT / "tests/stored/format-1-labels"


def test_layers_that_only_the_manifest_names_are_exported_and_listed_by_those_names(location):
    reader = locate(location, None).reader
    assert set(weights.choose(reader, ())) == {"first/kernel", "first/bias", "second (b)/kernel", "second (b)/bias"}
    assert "|- _kernel (second (b)/kernel) " in listing.tree(listing.contents(reader))


def test_they_cannot_be_swapped(location):
    shardpoint.restore({"model": listed_layers()}, location).assert_consumed()
    with pytest.raises(shardpoint.MismatchError, match="would get the weights of another layer"):
        shardpoint.restore({"model": listed_layers(["second (b)", "first"])}, location)
