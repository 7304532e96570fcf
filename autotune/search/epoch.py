"""The last phase for a script: find the other loaders of its epoch, such as validation, and search those too."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping
from typing import Any

from autotune.config.errors import WorkloadError
from autotune.config.settings import Settings, with_knobs
from autotune.hosts.messages import SelectLoaders
from autotune.hosts.runner import HostRunner
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import (
    WHOLE_EPOCH,
    EpochSurvey,
    Failure,
    LoaderGroup,
    Measurement,
    Record,
    Request,
    mean_rate,
)
from autotune.profiles.identity import LoaderInfo
from autotune.search.decision import Recommendation
from autotune.search.session import Session

_BETWEEN_EPOCHS = 90.0  # seconds that are allowed for getting to other loaders, beside the epoch's own
_WORTH_SEARCHING = 0.04  # of the whole epoch


@dataclasses.dataclass(frozen=True)
class Times:
    """Seconds in one epoch."""

    total: float
    restarts: float = 0.0  # the part spent on starting and ending passes


@dataclasses.dataclass(frozen=True)
class EpochPart:
    """The time that one group of loaders takes in an epoch, before and after tuning."""

    loaders: tuple[LoaderInfo, ...]
    trains: bool
    before: Times
    after: Times
    # The rest is None or empty if the group was not searched. Its times are then rough.
    verdict: str | None = None
    baseline: Settings | None = None
    settings: Settings | None = None
    searched: tuple[str, ...] = ()
    samples_per_sec: float | None = None
    ceiling: float | None = None
    interval: tuple[float, float] | None = None  # of its gain
    reseed: bool = False
    checked: bool = False


@dataclasses.dataclass(frozen=True)
class WholeEpoch:
    """Where the time of a script's epoch goes, before and after tuning."""

    parts: tuple[EpochPart, ...]  # the training loader's is first
    rest: float  # seconds in which no loader is read

    def seconds(self, when: str) -> float:
        """Return the epoch's length. `when` is `before` or `after`."""
        return sum(self.split(when).values())

    @property
    def speedup(self) -> float:
        return self.seconds("before") / self.seconds("after")

    def split(self, when: str) -> dict[str, float]:
        """Divide the epoch's seconds into training, validation, restarts and other."""
        split = {"training": 0.0, "validation": 0.0, "restarts": 0.0, "other": self.rest}
        for part in self.parts:
            times = getattr(part, when)
            split["training" if part.trains else "validation"] += times.total - times.restarts
            split["restarts"] += times.restarts
        return split

    def without_before(self) -> WholeEpoch:
        """Return the epoch with nothing to compare, as when it was measured under other choices than the baseline's."""
        return WholeEpoch(tuple(dataclasses.replace(part, before=part.after) for part in self.parts), self.rest)


def _times(runs: list[Measurement], passes: float) -> Times | None:
    """Return the seconds that so many passes take at the rate of these runs, or None if a pass has no length."""
    if not (seconds := [run.epoch_seconds for run in runs if run.epoch_seconds]):
        return None
    total = statistics.geometric_mean(seconds) * passes
    return Times(total, total * statistics.fmean(run.start_share for run in runs))


def searched_part(group: LoaderGroup, evidence: Evidence, best: Recommendation) -> EpochPart | None:
    """Describe a group that has been searched. None if the length of its pass is not known."""
    if not (after := _times(best.runs, group.passes)):
        return None
    probe = evidence.probe(best.settings.batch_size)
    return EpochPart(
        group.loaders,
        group.trains,
        _times(best.baseline_runs, group.passes) or after,
        after,
        best.verdict,
        evidence.baseline,
        best.settings,
        evidence.space.searched,
        mean_rate(best.runs),
        probe.samples_per_sec if probe else None,
        (best.gain.low, best.gain.high) if best.gain else None,
        bool(best.check and best.check.reseed),
        best.is_checked,
    )


def _rough_part(group: LoaderGroup) -> EpochPart:
    """Return a part of the epoch as the survey timed it, for loaders that are not searched."""
    rough = Times(group.seconds * group.passes)
    return EpochPart(group.loaders, group.trains, rough, rough)


@dataclasses.dataclass
class RestOfEpoch:
    """What the search found beyond the training loader."""

    survey: EpochSurvey | None = None
    whole: WholeEpoch | None = None  # None if the epoch's length is not known, or its end was not seen
    notes: list[str] = dataclasses.field(default_factory=list)
    baseline_faults: list[str] = dataclasses.field(default_factory=list)  # of the other loaders
    has_other_threads: bool = False  # the other loaders were also timed with the script's own thread count


class EpochSearch:
    """Surveys a script's epoch once its training loader is tuned to `best`, and searches the loaders that matter."""

    def __init__(
        self,
        session: Session,
        runner: HostRunner,
        evidence: Evidence,
        best: Recommendation,
        candidates: Mapping[str, tuple[Any, ...] | None],
    ) -> None:
        assert evidence.workload.loader_group
        self._session, self._runner = session, runner
        self._evidence, self._best, self._group = evidence, best, evidence.workload.loader_group
        self._candidates = {knob: values for knob, values in candidates.items() if knob != "batch_size"}
        times = _times(best.runs, 1)
        self._training_seconds = times.total if times else 0.0
        self._settled = _settings_by_name(self._group, evidence, best)
        self._needs_whole_epochs = False
        self._rest = RestOfEpoch()

    def run(self) -> RestOfEpoch:
        """Survey the rest of the epoch, and search the other loaders that take enough of it, the largest first."""
        rest, parts = self._rest, list[EpochPart]()
        try:
            rest.survey = self._survey()
            if rest.survey:
                groups = sorted(rest.survey.loader_groups, key=self._stake, reverse=True)
                parts = list(map(_rough_part, groups))
                whole = self._training_seconds + rest.survey.rest + sum(part.after.total for part in parts)
                for number, group in enumerate(groups):
                    if self._stake(group) > _WORTH_SEARCHING * whole:
                        share = self._stake(group) / sum(map(self._stake, groups[number:]))
                        parts[number] = self._search(group, share) or parts[number]
        except WorkloadError as error:
            what = "Not all other loaders were tuned" if rest.survey else "The rest of the epoch could not be measured"
            rest.notes.append(f"{what}. {error}")
        first = searched_part(dataclasses.replace(self._group, trains=True), self._evidence, self._best)
        if first and rest.survey and (rest.survey.complete or parts):
            rest.whole = WholeEpoch((first, *parts), rest.survey.rest)
        return rest

    def _stake(self, group: LoaderGroup) -> float:
        """Return the seconds of an epoch that searching this group could change. Other threads change its steps too."""
        has_same_threads = self._best.settings.intra_op_threads == self._evidence.baseline.intra_op_threads
        return group.seconds * group.passes * (group.wait if has_same_threads else 1)

    def _until(self) -> float:
        return min(self._session.limit, self._session.clock() + _BETWEEN_EPOCHS + 2 * self._training_seconds)

    def _run(self, request: Request) -> Record:
        """Run a request that belongs to no loader's evidence, and show its progress."""
        self._session.progress.running(request)
        self._session.progress.recorded(record := self._runner.run(request, self._until()))
        return record

    def _survey(self) -> EpochSurvey | None:
        """See what follows a shortened epoch, and if that shows too little, what follows a whole one."""
        seconds = self._training_seconds
        shorten = not seconds or seconds > WHOLE_EPOCH
        survey = self._ask_survey(shorten)
        # Some trainers validate only after an epoch of its full length.
        is_wanting = survey is None or bool(survey.unmeasured) or not survey.complete
        fits = 0 < 3 * seconds < self._session.limit - self._session.clock()
        if is_wanting and fits and (shorten or survey is None):
            self._rest.notes.clear()
            self._needs_whole_epochs = True
            survey = self._ask_survey(False) or survey
        return survey

    def _ask_survey(self, shorten: bool) -> EpochSurvey | None:
        """Have the script run on past its training pass, and return what it did there. A failure becomes a note."""
        record = self._run(Request("survey", self._best.settings, shorten=shorten))
        if failure := record.failure:
            note = f"The rest of the epoch was not measured: {failure.message.rstrip('.')}."
            if failure.kind == "error":
                note += f" The script failed after a shortened pass:\n{failure.details}"
            self._rest.notes.append(note)
        return record.survey

    def _search(self, group: LoaderGroup, share: float) -> EpochPart | None:
        """Search one group's knobs, in about `share` of the time that is left."""
        name, session = f"The loader over {group.loaders[0].id.label}", self._session
        spared = tuple(each.name for each in self._group.loaders) if group.nested or self._needs_whole_epochs else ()
        workload = self._runner.select(SelectLoaders(group, dict(self._settled), spared), self._until())
        if isinstance(workload, Failure):
            self._rest.notes.append(f"{name} was not searched: {workload.message.rstrip('.')}.")
            return None
        # The process has one count of threads, which the training loader's search has chosen.
        threads = self._best.settings.intra_op_threads
        workload = dataclasses.replace(workload, baseline=with_knobs(workload.baseline, intra_op_threads=threads))
        candidates = self._candidates | {"intra_op_threads": (threads,)}
        space = build_space(candidates, workload, exact=self._evidence.is_exact)
        evidence = dataclasses.replace(self._evidence, workload=workload, space=space, records=())
        session.progress.ready(workload)
        decision = session.for_other_loaders(evidence, share).search_knobs(evidence)
        if decision.settings is None:
            self._rest.notes.append(f"{name} was not tuned: the budget ran out. Raise --budget.")
            return None
        best = decision.recommendation
        self._settled |= _settings_by_name(group, evidence, best)
        if fault := decision.ranking.policy.baseline_fault:
            self._rest.baseline_faults.append(fault.reason)
        untuned = with_knobs(workload.baseline, intra_op_threads=self._evidence.baseline.intra_op_threads)
        is_comparable = untuned == workload.baseline or decision.is_final
        if not is_comparable and (run := self._run(Request("trial", untuned, "own threads")).measurement):
            best, self._rest.has_other_threads = dataclasses.replace(best, baseline_runs=[run]), True
        return searched_part(group, decision.evidence, best)


def _settings_by_name(group: LoaderGroup, evidence: Evidence, best: Recommendation) -> dict[str, Settings]:
    """Return the settings that a group's loaders run with from now on. The baseline is only that of the first."""
    loaders = group.loaders[:1] if best.settings == evidence.baseline else group.loaders
    return {each.name: best.settings for each in loaders}
