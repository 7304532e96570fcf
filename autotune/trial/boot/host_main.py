"""Starts the host of a `dataset` config. Spawned workers import this file again, hence the guard."""

if __name__ == "__main__":
    from autotune.trial.host import main

    main()
