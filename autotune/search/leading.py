"""The leading driver's search: today's settings, then the user's choices, then the boosts and the rest of the epoch."""

import dataclasses
import statistics
import time
from collections.abc import Callable

from autotune.config.choices import Combination, choice_values
from autotune.config.errors import WorkloadError
from autotune.config.knobs import BOOSTS
from autotune.config.settings import Settings
from autotune.config.train_config import Config
from autotune.hosts.runner import HostRunner
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import Failure, Record, Request, Workload
from autotune.profiles.storage import Profile, picked_choices, profile_loaders, tuned_baseline
from autotune.report.chosen import against_today
from autotune.report.outcome import Exclusion, Outcome, conclude
from autotune.search.boosts import Boosting
from autotune.search.choices import ChoiceSearch
from autotune.search.decision import Decision
from autotune.search.hosting import SearchOptions
from autotune.search.journal import RunFolder
from autotune.search.loop import Deadlines, search_boosts, search_stage
from autotune.search.nothing_ran import nothing_ran
from autotune.search.runner import Progress
from autotune.search.stages import RestSearch
from autotune.search.study import Study

_FIRST_STAGE = 0.75  # the share of a script's budget in which its first stage should end
_TODAY = 1 / 3  # and of that, where there are choices, the share for today's
_ON_NODES = "The choices were not searched, which needs one node. Today's stay."
_NO_TIME = "The budget left no time to try {0}. Raise --budget."
_OF_TRAINING = "Under other choices, the training loader's first batches were compared with today's, and nothing else."


class _Journalled(Progress):
    """Also writes each record down, for a search that is interrupted."""

    def __init__(self, progress: Progress, add: Callable[[Record], None]) -> None:
        self._progress, self._add = progress, add

    def choosing(self, choices: str) -> None:
        self._progress.choosing(choices)

    def running(self, request: Request) -> None:
        self._progress.running(request)

    def recorded(self, record: Record) -> None:
        self._add(record)
        self._progress.recorded(record)


@dataclasses.dataclass
class Lead:
    """`fresh` is the committed profile, if it still fits. Times are on the monotonic clock."""

    config: Config
    options: SearchOptions
    progress: Progress
    runner: HostRunner
    folder: RunFolder
    fresh: Profile | None
    began: float
    limit: float

    def search(self, workload: Workload) -> Outcome:
        config, ready = self.config, time.monotonic()
        aim = ready + (self.limit - ready) * (_FIRST_STAGE if config.command else 1)
        self._deadlines, self._journalled = Deadlines(aim, self.limit), _Journalled(self.progress, self.folder.add)
        has_choices = any(len(each.values) > 1 for each in config.choices.values())
        may_choose = has_choices and workload.nodes == 1
        earlier = self.folder.begin(workload, resume=self.options.resume and workload.nodes == 1)
        for record in earlier:
            self.runner.recall(record)
        if earlier:
            self.progress.say(f"Resuming an interrupted search, with its {len(earlier)} records.")
        self._study = self._new_study(evidence := self._evidence(workload))
        deadlines = Deadlines(ready + (aim - ready) * _TODAY, self.limit) if may_choose else self._deadlines
        today = search_stage(
            self.runner, evidence, self._study, deadlines, self._journalled, self._committed((), workload), earlier
        )
        if today.settings is None:
            raise nothing_ran(today, ready - self.began, self.limit - ready)
        if may_choose:
            outcome, decision = self._choose(today, ready - self.began, time.monotonic() - ready)
        else:
            outcome, decision = self._finish(today)
            outcome = _noting(outcome, *[_ON_NODES] * has_choices)
        crash = self.runner.crash
        if crash and not any(crash.message in note for note in outcome.notes):
            outcome = _noting(
                outcome, f"The script crashed once, perhaps over a pass that the search shortened:\n{crash.details}"
            )
        fresh = self.fresh
        if fresh and decision.keeps_committed and not decision.plan.faults and _says_no_more(outcome.profile, fresh):
            return dataclasses.replace(outcome, profile=fresh, kept=True)
        return outcome

    def _evidence(self, workload: Workload) -> Evidence:
        config, space = self.config, build_space(self.config.candidates, workload)
        return Evidence(workload, space, (), config.gpu_busy_weight, bool(config.command), config.trust_stream)

    def _new_study(self, evidence: Evidence) -> Study:
        counts = {name: len(choice.values) for name, choice in self.config.choices.items()}
        return Study(evidence.space, self.options.seed, self.folder.new_study(), counts)

    def _committed(self, combination: Combination, workload: Workload) -> Settings | None:
        is_of_it = self.fresh and picked_choices(self.fresh, self.config) == combination
        return tuned_baseline(self.fresh, self.config, workload.baseline) if self.fresh and is_of_it else None

    def _finish(self, plain: Decision) -> tuple[Outcome, Boosting]:
        """Go on from the best plain settings of the combination that is running."""
        config, runner, deadlines, rest = self.config, self.runner, self._deadlines, None
        boosting = Boosting.after(plain, config.allowed_boosts)
        decision = search_boosts(runner, boosting, self._study, deadlines, self._journalled)
        if config.command and not decision.is_final:
            rest = RestSearch(runner, decision, config.candidates, self._new_study, deadlines, self.progress).run()
        return conclude(config, decision, rest), decision

    def _choose(self, today: Decision, set_up: float, searching: float) -> tuple[Outcome, Boosting]:
        offered, deadlines = self.config.choices, self._deadlines
        chooser = ChoiceSearch(self.runner, offered, today, self._evidence, self._study, deadlines, self._journalled)
        chooser.explore((self.fresh and picked_choices(self.fresh, self.config)) or (), 2 * set_up + searching)
        if not (found := chooser.standing.leader and self._with_the_leader(chooser)):
            chooser.standing.leader = ()
            chooser.enter(())
            outcome, decision = self._finish(today)
            profile = dataclasses.replace(outcome.profile, choices=choice_values(offered, ()))
            found = dataclasses.replace(outcome, profile=profile), decision
        outcome, decision = found
        excluded = [Exclusion(each.choices, each.excluded) for each in chooser.tried if each.excluded]
        leader = chooser.standing.leader
        was_compared = leader and not any(offered[name].changes_data for name, _ in leader)
        outcome = _noting(outcome, *[_OF_TRAINING] * bool(was_compared))
        if chooser.is_cut_short:
            outcome = _noting(outcome, _NO_TIME.format(", ".join(chooser.untried) or "more combinations of choices"))
        if chooser.untried:
            measured = dataclasses.replace(outcome.measured, cut_short=True)
            profile = dataclasses.replace(outcome.profile, measured=measured)
            outcome = dataclasses.replace(outcome, measured=measured, profile=profile)
        shown = dataclasses.replace(
            outcome,
            excluded=(*excluded, *outcome.excluded),
            tried={each.choices: each.samples_per_sec for each in chooser.tried},
            chosen=tuple(_changes(self.config, picked_choices(outcome.profile, self.config) or ())),
        )
        return shown, decision

    def _with_the_leader(self, chooser: ChoiceSearch) -> tuple[Outcome, Boosting] | None:
        """Search the best combination as today's was. None if it fails, or is not confirmed."""
        leader, deadlines, today = chooser.standing.leader, self._deadlines, chooser.today
        self.progress.choosing(chooser.named(leader))
        if isinstance(workload := chooser.enter(leader), Failure):
            return None
        try:
            committed = self._committed(leader, workload)
            plain = search_stage(
                self.runner, chooser.evidence[leader], self._study, deadlines, self._journalled, committed
            )
            if plain.settings is None or (plain.settings.num_workers and not plain.check):
                chooser.standing.exclude(leader, "No settings were found, and checked, that are safe with it")
                return None
            outcome, decision = self._finish(plain)
        except WorkloadError as error:
            chooser.standing.exclude(leader, str(error).splitlines()[0])
            return None
        runs = decision.runs(outcome.settings)
        plain_rate = decision.plain_rate or statistics.geometric_mean(each.samples_per_sec for each in runs)
        if not (won := chooser.close(runs, plain_rate)):
            return None
        picked = choice_values(self.config.choices, leader)
        return against_today(outcome, conclude(self.config, today), won, picked), decision


def _changes(config: Config, combination: Combination) -> list[str]:
    named = ((name, config.choices[name], number) for name, number in combination)
    return [
        f"{name}: {choice.texts[0] or 'null'} -> {choice.texts[number] or 'null'}"
        + ", which changes the data" * choice.changes_data
        for name, choice, number in named
    ]


def _noting(outcome: Outcome, *notes: str) -> Outcome:
    return dataclasses.replace(outcome, notes=(*outcome.notes, *notes))


def _says_no_more(new: Profile, old: Profile) -> bool:
    """Whether the new profile has no gain that the old one lacks, and no other first finding."""

    def gains(profile: Profile) -> set[str]:
        loaders = {each.name for each in profile_loaders(profile)[1:] if each.tuned or each.settings}
        return loaders | (profile.boost.keys() & BOOSTS.keys())

    titles = {profile.findings[0].partition(". ")[0] for profile in (new, old) if profile.findings}
    return gains(new) <= gains(old) and len(titles) < 2
