"""Makes pipelines save their finished rows every $SAVE_SECONDS. Run as a module, it is a worker."""

import os

from rowmill.runner.execute import flow, worker

flow.SAVE_SECONDS = float(os.environ["SAVE_SECONDS"])

if __name__ == "__main__":
    worker.main()
