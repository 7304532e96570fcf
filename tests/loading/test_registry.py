import torch
from torch.utils.data import DataLoader

from autotune.loading.registry import LoaderRegistry
from autotune.profiles.identity import LoaderInfo, command_terms, recognise
from tests.workloads import Slow


def test_loaders_of_one_class_and_length_are_told_apart():
    names, quick, slow = LoaderRegistry(), Slow(9, ms=0), Slow(9, ms=5)
    twins = [names.identify(DataLoader(dataset, shuffle=True)).twin for dataset in (quick, slow, quick, slow)]
    assert twins == [0, 1, 0, 1]
    with torch.no_grad():
        assert names.identify(DataLoader(quick)).name == "Slow, in order, without gradients, no. 1"


def test_a_loader_that_is_built_anew_keeps_its_name():
    names, kept = LoaderRegistry(), []
    for epoch in range(3):
        assert names.identify(DataLoader(Slow(9, ms=epoch))).twin == 0  # the old one has gone
        kept.append(DataLoader(Slow(7)))
        assert names.identify(kept[-1]).twin == 0  # the old one lives on, and is the same


def test_a_recorded_loader_is_known_again_by_its_kind_length_and_place():
    first, second = (LoaderInfo(f"A, shuffled, no. {twin + 1}", 100, twin) for twin in (1, 2))
    found = [recognise([first, second], LoaderInfo("A, shuffled, no. 9", 100, twin)) for twin in range(4)]
    assert found == [None, first, second, second]
    assert recognise([first], LoaderInfo("A, in order, no. 2", 100, 1)) is None


def test_the_terms_of_a_command_are_its_script_and_the_sizes_that_were_seen():
    command = ["python", "/code/train.py", "--lr", "0.1", "--batch-size=32", "--epochs", "90", "data.side=224"]
    assert command_terms(command, {32, 224}) == ["train.py", "--batch-size 32", "data.side 224"]
