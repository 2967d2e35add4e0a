"""Files of a model, from a local folder or the Hugging Face Hub."""

from pathlib import Path

from fixedpoint_flow.errors import UserError, brief


def model_file(model: str, filename: str) -> Path:
    """The path of `filename` in the folder or Hub model `model`, downloaded once if need be."""
    if Path(model).is_dir():
        if not (Path(model) / filename).is_file():
            raise UserError(f"the folder {model} has no {filename}")
        return Path(model) / filename
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(model, filename)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(model, filename))
    except Exception as error:  # The client's errors share no base class.
        raise UserError(f"cannot download {filename} of {model}: {brief(error)}") from error
