"""Trains an experiment's last stage, and scores nothing.

python tests/train_only.py EXPERIMENT WORKDIR [KEY=VALUE ...]
"""

import sys
from pathlib import Path

from fixedpoint_flow.config import overrides
from fixedpoint_flow.config.experiment import Experiment
from fixedpoint_flow.training.pipeline import Pipeline


def pipeline(experiment, workdir, *settings):
    loaded = overrides.load(experiment, [f"--config.{setting}" for setting in settings])
    return Pipeline(Experiment.parse(loaded), Path(workdir))


def train(*arguments):
    stages = pipeline(*arguments)
    return stages.run(stages.experiment.order[-1])


if __name__ == "__main__":
    print(train(*sys.argv[1:]).path)
