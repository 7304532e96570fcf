"""The rest of a script's epoch: find its other stages, such as validation, and search those where it can pay."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from autotune.config.errors import WorkloadError
from autotune.config.settings import Settings, with_knobs
from autotune.measure.evidence import Evidence, build_space
from autotune.measure.records import EpochSurvey, Failure, LoaderGroup, Measurement, Request
from autotune.search.decision import Decision
from autotune.search.loop import Deadlines, search_stage
from autotune.search.runner import Progress, ScriptRunner
from autotune.search.study import Study

_SHORT_EPOCH = 2.0  # seconds; a survey lets such an epoch run to its end
_BETWEEN_EPOCHS = 90.0  # seconds that are allowed for getting to a stage, beside the epoch's own
_WORTH_SEARCHING = 0.04  # of the whole epoch


@dataclasses.dataclass(frozen=True)
class OtherLoaders:
    stage: LoaderGroup
    decision: Decision | None = None  # None if it was not searched
    untuned: Measurement | None = None  # under the script's own threads, if the search changed those


@dataclasses.dataclass(frozen=True)
class RestOfEpoch:
    survey: EpochSurvey | None = None  # None if none came
    stages: tuple[OtherLoaders, ...] = ()
    notes: tuple[str, ...] = ()


def pass_seconds(runs: list[Measurement]) -> float | None:
    known = [run.epoch_seconds for run in runs if run.epoch_seconds]
    return statistics.geometric_mean(known) if known else None


@dataclasses.dataclass
class RestSearch:
    runner: ScriptRunner
    main: Decision
    candidates: Mapping[str, tuple[Any, ...] | None]
    new_study: Callable[[Evidence], Study]
    deadlines: Deadlines
    progress: Progress
    notes: list[str] = dataclasses.field(default_factory=list)

    def run(self) -> RestOfEpoch:
        tuned, stage = self.main.settings, self.main.evidence.workload.stage
        assert tuned and stage
        self._tuned, self._epoch = tuned, pass_seconds(self.main.runs(tuned))
        self._settled = _settled(stage, self.main)
        self._names = tuple(each.name for each in stage.loaders)
        self._needs_whole_epochs = False
        survey, others = None, list[OtherLoaders]()
        try:
            if survey := self._survey():
                others = [OtherLoaders(each) for each in survey.stages]
                others.sort(key=lambda other: -self._stake(other.stage))
                whole = (self._epoch or 0) + survey.rest + sum(each.seconds * each.passes for each in survey.stages)
                for number, other in enumerate(others):
                    if self._stake(other.stage) > _WORTH_SEARCHING * whole:
                        share = self._stake(other.stage) / sum(self._stake(each.stage) for each in others[number:])
                        others[number] = self._search(other.stage, share)
        except WorkloadError as error:
            self.notes.append(f"The rest of the epoch could not be measured. {error}")
        return RestOfEpoch(survey, tuple(others), tuple(self.notes))

    def _stake(self, stage: LoaderGroup) -> float:
        """Seconds of an epoch that a search of this stage could change. Another thread count changes its steps too."""
        same_threads = self._tuned.intra_op_threads == self.main.evidence.baseline.intra_op_threads
        return stage.seconds * stage.passes * (stage.wait if same_threads else 1)

    def _until(self) -> float:
        return min(self.deadlines.limit, self.deadlines.clock() + _BETWEEN_EPOCHS + 2 * (self._epoch or 0))

    def _survey(self) -> EpochSurvey | None:
        shorten = not self._epoch or self._epoch > _SHORT_EPOCH
        survey = self._ask(shorten)
        # Some trainers validate only after an epoch of its full length.
        is_wanting = survey is None or bool(survey.unmeasured) or not survey.complete
        fits = self._epoch and 3 * self._epoch < self.deadlines.limit - self.deadlines.clock()
        if is_wanting and fits and (shorten or survey is None):
            self.notes.clear()
            self._needs_whole_epochs = True
            survey = self._ask(False) or survey
        return survey

    def _ask(self, shorten: bool) -> EpochSurvey | None:
        self.progress.running(request := Request("survey", self._tuned, shorten=shorten))
        record = self.runner.run(request, self._until())
        if failure := record.failure:
            cause = f"The script failed after a shortened pass:\n{failure.details}" if failure.kind == "error" else ""
            self.notes.append(f"The rest of the epoch was not measured: {failure.message.rstrip('.')}. {cause}".strip())
        self.progress.recorded(record)
        return record.survey

    def _search(self, stage: LoaderGroup, share: float) -> OtherLoaders:
        spared = self._names if stage.nested or self._needs_whole_epochs else ()
        workload = self.runner.focus(stage, dict(self._settled), spared, self._until())
        if isinstance(workload, Failure):
            self.notes.append(f"'{stage.loaders[0].name}' was not searched: {workload.message.rstrip('.')}.")
            return OtherLoaders(stage)
        # The process has one count of threads, which the first stage has chosen.
        threads, now = self._tuned.intra_op_threads, self.deadlines.clock()
        workload = dataclasses.replace(workload, baseline=with_knobs(workload.baseline, intra_op_threads=threads))
        candidates = {knob: values for knob, values in self.candidates.items() if knob != "batch_size"}
        space = build_space(candidates | {"intra_op_threads": (threads,)}, workload)
        evidence = dataclasses.replace(self.main.evidence, workload=workload, space=space, records=())
        deadlines = dataclasses.replace(self.deadlines, aim=now + share * (self.deadlines.limit - now))
        self.progress.ready(workload)
        decision = search_stage(self.runner, evidence, self.new_study(evidence), deadlines, self.progress)
        if decision.settings is None:
            self.notes.append(f"'{stage.loaders[0].name}' was not tuned: the budget ran out. Raise --budget.")
            return OtherLoaders(stage)
        self._settled |= _settled(stage, decision)
        own = with_knobs(workload.baseline, intra_op_threads=self.main.evidence.baseline.intra_op_threads)
        if own == workload.baseline or decision.is_final:
            return OtherLoaders(stage, decision)
        self.progress.running(request := Request("trial", own, "own threads"))
        self.progress.recorded(record := self.runner.run(request, self._until()))
        return OtherLoaders(stage, decision, record.measurement)


def _settled(stage: LoaderGroup, decision: Decision) -> dict[str, Settings]:
    assert decision.settings
    changes = decision.settings != decision.evidence.baseline
    return {each.name: decision.settings for each in stage.loaders[: None if changes else 1]}
