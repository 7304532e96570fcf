"""A search on several nodes: one driver leads, and the others keep their ranks running for it."""

import time
from typing import Any

from autotune.errors import workload_error
from autotune.records import Failure
from autotune.runners.hosted import GRACE, HostRunner
from autotune.runners.messages import Finish

_MOST_FAILURES = 8


def announce(runner: HostRunner, outcome: Any) -> None:
    """Hand the result to the other nodes."""
    runner.hosts.until = time.monotonic() + GRACE
    for _ in range(2):  # the script may have ended since its last answer
        if isinstance(runner.hosts.greet(), Failure):
            return
        runner.hosts.launch().send(Finish(outcome))
        if runner.hosts.receive("finished")[0] == "finished":
            return


def follow(runner: HostRunner) -> Any:
    """Serve another node's driver, until its result comes."""
    hosts, failures = runner.hosts, 0
    hosts.until = max(hosts.until or 0, time.monotonic()) + 2 * GRACE
    while True:
        if isinstance(greeting := hosts.greet(), Failure):
            raise workload_error("The node that leads the search has stopped", greeting)
        topic, content = hosts.receive("finished", "relaunch", "record")
        if topic == "finished":
            hosts.receive()  # the leader ends the job, once it knows that we have the result
            return content.outcome
        if topic == "record":
            failures = 0
            runner.expect(content.request)
            hosts.say(f"Measured {content.request.purpose or content.request.kind}.")
        elif topic == "relaunch":
            hosts.batch_size = content.batch_size
            hosts.receive()
        elif (failures := failures + 1) == _MOST_FAILURES:
            raise workload_error("This node's ranks keep failing", content)
