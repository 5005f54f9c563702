"""What a replica's process runs. Its package has imported `replica` by then, so that cannot be the main module."""

from rowmill.runner.execute.replica import main

if __name__ == "__main__":
    main()
