"""Makes workers save their finished rows every $SAVE_SECONDS. Run as a module, it is a worker for token ids."""

import os

from rowmill.runner.execute import worker, worker_process

worker.SAVE_SECONDS = float(os.environ.get("SAVE_SECONDS", worker.SAVE_SECONDS))

if __name__ == "__main__":
    worker_process.import_module = lambda name: None  # Importing the tokenizers ahead takes seconds.
    worker_process.main()
