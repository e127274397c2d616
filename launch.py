"""Train, evaluate, predict, report and export. See `python launch.py --help`."""

from cifar_jax.cli.main import main

if __name__ == "__main__":
    main()
