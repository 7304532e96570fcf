"""Which combination of the user's choices runs next. Nothing here has a clock or a process."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from autotune.choices import Choice, Combination, combined

_MOST_MISSES = 2  # sampled combinations in a row that gained nothing
_BETTER = 1.05  # a combination must gain this much, as its trials lie a set-up apart from its rival's
_CLOSE = 0.8  # of the best score. A second that close may have lost to the machine's drift

Propose = Callable[[Callable[[Combination], bool]], Combination | None]


@dataclasses.dataclass
class Standing:
    """What is known so far. It starts with the score of today's choices."""

    scores: dict[Combination, float]
    leader: Combination = ()
    excluded: dict[Combination, str] = dataclasses.field(default_factory=dict)  # with the reason
    ruled_out: set[tuple[str, int]] = dataclasses.field(default_factory=set)

    def add(self, combination: Combination, score: float) -> None:
        self.scores[combination] = score
        if score > _BETTER * self.scores[self.leader]:
            self.leader = combination

    def exclude(self, combination: Combination, reason: str) -> None:
        self.excluded[combination] = f"{reason.rstrip('.')}."
        # Blame a value only if it is the one that no combination that ran has had.
        if len(fresh := set(combination).difference(*self.scores)) == 1:
            self.ruled_out |= fresh

    def may_run(self, combination: Combination) -> bool:
        is_new = combination not in self.scores and combination not in self.excluded
        return is_new and not self.ruled_out.intersection(combination)

    def leader_with(self, name: str, number: int) -> Combination:
        return combined(dict(self.leader) | {name: number})


def in_turn(
    offered: Mapping[str, Choice], committed: Combination, standing: Standing, propose: Propose
) -> Iterator[Combination]:
    """Each value beside the best so far, close seconds again, then the sampler's. Enter each result in `standing`."""
    seconds = dict[str, int]()
    # Those that must leave the data alone come first, while there are today's samples to compare with.
    for name, choice in sorted(offered.items(), key=lambda pair: pair[1].changes_data):
        rivals = {0: standing.leader}
        for number in sorted(range(1, len(choice.values)), key=lambda number: (name, number) not in committed):
            rivals[number] = standing.leader_with(name, number)
            yield rivals[number]
        beaten = {number: standing.scores.get(each, 0.0) for number, each in rivals.items() if each != standing.leader}
        if max(beaten.values(), default=0.0) > _CLOSE * standing.scores[standing.leader]:
            seconds[name] = max(beaten, key=beaten.__getitem__)
    misses = 0
    for name, number in seconds.items():
        if standing.may_run(combination := standing.leader_with(name, number)):
            yield combination
            misses = _MOST_MISSES - 1  # the sampler then has one try
    while misses < _MOST_MISSES and (proposed := propose(standing.may_run)):
        yield proposed
        misses = 0 if standing.leader == proposed else misses + 1
