"""A rank's connection to its node's driver, apart from anything that the user's code prints."""

import faulthandler
import multiprocessing
import os
import threading
import time
from multiprocessing.connection import Client
from typing import Any, NoReturn

from autotune.measure.workspace import Workspace
from autotune.orders import own_orders
from autotune.records import Failure
from autotune.runners.messages import Start


class Link:
    def __init__(self) -> None:
        self.orders = orders = own_orders()
        self.workspace, self._sending = Workspace(orders.folder), threading.Lock()
        self._connection = Client(orders.address, authkey=bytes.fromhex(orders.key))
        self.start: Start = self.receive()
        # Workers that are killed leave their sockets behind: put those where the keeper cleans up.
        multiprocessing.current_process()._config["tempdir"] = orders.folder  # type: ignore[attr-defined]
        faulthandler.enable(2)
        self.workspace.report_stacks()

    def send(self, topic: str, content: Any = None) -> None:
        with self._sending:
            self._connection.send((topic, content))

    def receive(self) -> Any:
        return self._connection.recv()

    def tell(self, phase: str) -> None:
        self.send("phase", phase)

    def fail(self, failure: Failure) -> NoReturn:
        """Report what this host cannot go on after, and wait to be ended. Raising would run the script's handlers."""
        self.send("failure", failure)
        time.sleep(60)
        os._exit(1)
