"""Makes workers save their finished rows every $SAVE_SECONDS. Run as a module, it is a worker."""

import os

from rowmill.runner.execute import worker, worker_process

worker.SAVE_SECONDS = float(os.environ["SAVE_SECONDS"])

if __name__ == "__main__":
    worker_process.main()
