"""The one place that knows how the manifests of earlier releases differ from today's.

A setting that was added later needs nothing here. A stored run lacks it, and so gets the default
that its dataclass, Flax module or loss declares. Only a setting that was removed, renamed or given
another meaning needs a step in this file.
"""

from fixedpoint_flow.support.options import Json


def upgraded(manifest: Json) -> Json:
    """Rewrites a stored manifest in today's terms. The file on disk stays as it is.

    Args:
      manifest: the content of `manifest.json`, from any release.

    Returns:
      The same run's manifest, as this release would have written it.
    """
    if isinstance(data := manifest.get("data"), dict) and "digest" in data:
        manifest = manifest | {"data": {"split": "end"} | data}  # The only split before 0.3.0.
    config, name = manifest.get("config"), manifest.get("name")
    stage = config.get(name) if isinstance(config, dict) else None
    if not isinstance(config, dict) or not isinstance(stage, dict):
        return manifest
    return manifest | {"config": config | {name: _without_mmd(stage)}}


def _without_mmd(stage: Json) -> Json:
    """Version 0.2.0 had an MMD term in matching. A run that used it keeps the keys as a record."""
    loss = stage.get("loss", {})
    if stage.get("objective") != "dmd" or loss.get("mmd_weight"):
        return stage
    return stage | {"loss": {k: v for k, v in loss.items() if k not in ("mmd_weight", "bandwidth")}}


def predates_epoch_limits(stage: Json) -> bool:
    """Tells whether a run goes on to all its `steps`, though today's preset would end it sooner.

    Args:
      stage: the stored settings of a stage whose preset has a limit on epochs today.

    Returns:
      True if the run was started before version 0.3.0, which brought those limits.
    """
    return "epoch_limit" not in stage
