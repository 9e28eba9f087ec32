"""A torch Dataset as DATA."""

from pathlib import Path

import pytest
from helpers import train
from listing import Listing

from abreast.errors import InputError

OWN = Path(__file__).with_name("own_datasets.py")


@pytest.fixture(autouse=True)
def images(colours, monkeypatch):
    monkeypatch.setenv("IMAGES", str(colours))


@pytest.mark.parametrize("name", ["pair", "tensors", "image_folders"])
def test_it_gives_what_the_folder_gives(clean, name):
    assert Listing(f"{OWN}:{name}").sides == clean


def test_all_replicas_see_one_random_split():
    result = train(
        f"{OWN}:split_at_random", "run", "--model smallnet --steps 40 --lr .01 --slice-size 20 --replicas 2"
    )
    assert result["metrics"]["top1"] == 1


def test_a_long_scan_is_no_stall():
    result = train(
        f"{OWN}:slow_to_list",
        "run",
        "--model smallnet --steps 2 --slice-size 20 --replicas 2 --stall-limit 3",
    )
    assert result["ledger"]["startup"] > 10


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("normalised", "Leave out Normalize"),
        ("randomised", "random transforms"),
        ("endless", "has a length and can be indexed"),
        ("as_tensor", "failed: TypeError"),
        ("absent", "no function named 'absent'"),
    ],
)
def test_refusals(name, message):
    with pytest.raises(InputError, match=message):
        Listing(f"{OWN}:{name}")
