"""The settings that decide what a run learns, in a form that later releases keep.

Every value that equals its declared default is left out. A run from before a setting existed lacks
that setting too, so the two still compare equal, and a new setting needs no migration.
"""

from fixedpoint_flow import configs
from fixedpoint_flow.config.stage import AuxiliarySettings, Prompts, Stage
from fixedpoint_flow.config.stamps import as_json, without_stamps
from fixedpoint_flow.core.schedule import Flow
from fixedpoint_flow.methods import registry
from fixedpoint_flow.runs.manifest import Manifest
from fixedpoint_flow.spaces import base as spaces
from fixedpoint_flow.support import options
from fixedpoint_flow.support.options import Json

_NOT_TRAINING = (
    "sample",
    "sampler",
    "eval_steps",
    "run",
    "init",
    "parent",
    "epochs",
    "epoch_limit",
)


def _declared_defaults(manifest: Manifest, section: Json, stage: Stage | None) -> Json:
    method = stage.method if stage else registry.METHODS.get(manifest.kind)
    family = registry.FAMILIES.get(manifest.network["family"])
    loss = stage.loss_function if stage else method and method.losses.get(section["objective"])
    known = {
        "network": options.of(family.network) if family else {},
        "flow": options.of(Flow),
        "latents": options.of(type(spaces.resolve(manifest.latents))),
        "prompts": options.of(Prompts),
        "loss": method.loss_options(loss) if method and loss else {},
    }
    for auxiliary in method.auxiliaries if method else ():
        known[auxiliary.name] = options.of(AuxiliarySettings)
        known[f"{auxiliary.name}.loss"] = method.loss_options(auxiliary.loss) if method else {}
    defaults = {name: options.defaults(keys) for name, keys in known.items()}
    return dict(configs.flatten(as_json(options.defaults(options.of(Stage)) | defaults)))


def training_settings(manifest: Manifest, stage: Stage | None = None) -> Json:
    """Extracts the settings of a run's own stage that shape its training.

    Args:
      manifest: the manifest of a run that this package has trained, or is about to.
      stage: a stage of the same method. Only this knows the defaults of a user's loss.

    Returns:
      The settings that differ from their defaults, by their dotted keys. The network, flow and
      prompts are as they were resolved, and a user's code stands by its name alone.
    """
    config = manifest.config or {}
    section = {k: v for k, v in config[manifest.name].items() if k not in _NOT_TRAINING}
    section |= {
        "seed": config["seed"] if section["seed"] is None else section["seed"],
        "precision": manifest.precision,
        "network": manifest.network,
        "flow": manifest.flow,
        "latents": section.get("latents", {}) | manifest.latents,
        "prompts": manifest.prompts or {},
    }
    defaults = _declared_defaults(manifest, section, stage)
    settings = configs.flatten(without_stamps(as_json(section)))
    return {key: value for key, value in settings if value != defaults.get(key)}
