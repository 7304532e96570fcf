"""The order in which combinations of choices are tried."""

import math

from hypothesis import given
from hypothesis import strategies as st

from autotune.config.choices import Choice
from autotune.search.choices import ChoiceRanking, combinations_to_try

OFFERED = {name: Choice((0, 1, 2), ("0", "1", "2")) for name in "abc"}


def searched(score):
    standing, ran = ChoiceRanking({(): score(())}), []
    for combination in combinations_to_try(OFFERED, (), standing, lambda may_run: None):
        ran.append(combination)
        standing.add(combination, score(combination))
    assert len(ran) == len(set(ran)) <= 9
    return standing.leader


@given(st.lists(st.permutations([1, 1.1, 2]), min_size=3, max_size=3))
def test_choices_that_are_independent_each_get_their_best_value(worths):
    def score(combination):
        return math.prod(worth[dict(combination).get(name, 0)] for name, worth in zip(OFFERED, worths, strict=True))

    assert math.isclose(score(searched(score)), 2**3)


def test_a_value_that_lost_to_one_lucky_trial_gets_another():
    def score(combination):
        return (1.4 if combination == (("a", 1),) else 1) * math.prod((1, 2, 2.5)[number] for _, number in combination)

    assert searched(score) == (("a", 2), ("b", 2), ("c", 2))
