"""A pretrained model's files, from the Hugging Face hub."""

from pathlib import Path

from lipfed_flwr.core.errors import InputError

WEIGHTS = "model.safetensors"


def hub_file(repository: str, name: str, way_out: str) -> Path:
    """The hub's own client would go online even for a file that it has."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(repository, name)
        return Path(cached if isinstance(cached, str) else hf_hub_download(repository, name))
    except Exception as error:  # the hub's client has errors of many kinds
        raise InputError(
            f"Cannot download {name} of {repository} from the Hugging Face hub "
            f"({type(error).__name__}). Check the name, or fetch it on another machine, and {way_out}."
        ) from error
