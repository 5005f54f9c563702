import sys

from rowmill.runner.cli import main

sys.exit(main())
