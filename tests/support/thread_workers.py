"""Workers as threads of the test's process, where its patches reach them."""

import threading
from queue import SimpleQueue

from rowmill.runner.execute import worker_process
from rowmill.runner.execute.messages import Died, Started, Stop
from tests.support.mill import InlineExecutor


class ThreadWorker:
    def __init__(self, deliver):
        self._inbox, self._deliver = SimpleQueue(), deliver
        self._parent = worker_process.ParentConnection(deliver, self._inbox.get, self._run_dry)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def send(self, message):
        self._inbox.put(message)

    def stop(self):
        self._inbox.put(Stop())
        self._thread.join()

    def _run_dry(self):
        """No signal can interrupt a thread, so it is answered that there is nothing."""
        for queue in (self._parent.leases, self._parent.leases, self._parent.orders):
            queue.put(None)

    def _serve(self):
        self._deliver(Started())
        try:
            worker_process.serve(self._parent, InlineExecutor)
        except BaseException:
            self._deliver(Died("was killed"))


class ThreadExecutor(InlineExecutor):
    def role_for(self, rows, replicas):
        return "worker"

    def start(self, role, execution, deliver):
        return ThreadWorker(deliver)
