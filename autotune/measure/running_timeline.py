"""A timeline that keeps up with the loop as it runs, and with the device that works behind the loop."""

from autotune.measure import accelerator
from autotune.measure.accelerator import StepEvents
from autotune.measure.timeline import Meter, Timeline


class RunningTimeline:
    """A timeline that starts now, with an idle device. A step counts as done when the device has finished it."""

    def __init__(self, meter: Meter, names: list[str], events: StepEvents) -> None:
        events.restart()
        self._meter, self._events, self.timeline = meter, events, Timeline(names)
        self.start = self._read = len(meter.events)
        self.began = meter.clock()
        self.event_seconds = 0.0  # spent on recording and reading the device's timing events. Training has none
        self._queued_at: list[float] = []  # when the loop was done with each step
        self._finished = 0  # the steps that the device is known to have finished

    def catch_up(self) -> int:
        """Read the meter's new events, and return how many batches the loop is done with."""
        timeline, events = self.timeline, self._meter.events[self._read :]
        self._read += len(events)
        timeline.read(events)
        timeline.finish_step(now := self._meter.clock())
        while self._events.is_recording and (step := len(self._queued_at)) < len(timeline.done):
            self._take_finished()
            self._queued_at.append(now)
            timeline.set_lag(step, self._events.mark() - now)  # until the device has finished it
            timeline.leave_out_until(recorded := self._meter.clock())
            self.event_seconds += recorded - now
        return len(timeline.done)

    def _take_finished(self) -> None:
        for finish in self._events.finished():
            if self._finished < len(self.timeline.done):  # the timeline may have been cut back
                self.timeline.set_lag(self._finished, finish - self._queued_at[self._finished])
            self._finished += 1

    def synchronize(self) -> None:
        """Wait for all the work that has been queued, on any stream, and count the wait as part of the last step."""
        timeline, began = self.timeline, self._meter.clock()
        accelerator.synchronize()
        if not timeline.done:
            return
        waited = self._meter.clock() - began
        if self._queued_at:
            self._queued_at[-1] += waited
        timeline.lengthen_step(waited)
        self._take_finished()
        if timeline.epoch_ends:  # in training, such work goes on while an epoch starts
            timeline.shorten_start(waited)
