"""Workers as threads of the test's process, where its patches reach them."""

import threading
from queue import SimpleQueue

from rowmill.runner.execute import orders, worker
from rowmill.runner.execute.child import Died, Started
from tests.support.mill import InlineExecutor


class ThreadWorker:
    def __init__(self, report):
        self._inbox, self._report = SimpleQueue(), report
        self._parent = worker.Parent(lambda message: report(self, message), self._inbox.get, self._run_dry)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def send(self, message):
        self._inbox.put(message)

    def stop(self):
        self._inbox.put(orders.Stop())
        self._thread.join()

    def _run_dry(self):
        """No signal can interrupt a thread, so it is answered that there is nothing."""
        for queue in (self._parent._grants, self._parent._grants, self._parent._orders):
            queue.put(None)

    def _serve(self):
        self._report(self, Started())
        try:
            worker.serve(self._parent, InlineExecutor)
        except BaseException:
            self._report(self, Died("was killed"))


class ThreadExecutor(InlineExecutor):
    def role_for(self, rows, replicas):
        return "worker"

    def start(self, role, execution, report):
        return ThreadWorker(report)
