"""Trains an experiment's last stage, and scores nothing.

python tests/train_only.py EXPERIMENT WORKDIR [KEY=VALUE ...]
"""

import sys
from pathlib import Path

from fixedpoint_flow.jobs import checks, settings
from fixedpoint_flow.training.pipeline import Pipeline


def pipeline(experiment, workdir, *overrides):
    loaded = settings.load(experiment, [f"--config.{override}" for override in overrides])
    checks.check(loaded)
    return Pipeline(loaded, Path(workdir))


def train(*arguments):
    stages = pipeline(*arguments)
    return stages.run(stages.chain()[-1])


if __name__ == "__main__":
    print(train(*sys.argv[1:]).path)
