"""Tells media that vLLM has named by their contents from those that it names on a client's word."""

from collections.abc import Callable

from vllm.multimodal.hasher import MultiModalHasher
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.processing.inputs import ProcessorInputs

from ..connector.hooks import intercept
from ._internals import BY_CLIENT, BY_CONTENT, has_id_in_exif


def is_named_by_client(media: MultiModalFeatureSpec) -> bool:
    """Media that skip the processor's cache were rendered elsewhere, and bring their own hash."""
    return bool(media.skip_mm_cache or (media.mm_hash or "").startswith(BY_CLIENT))


def keep_clients_names_apart() -> None:
    """vLLM hides a uuid in a hash if there are processor arguments, if it is EXIF data, or if a model hashes it again.

    Only the front end can see that. It imports the connector when it reads its configuration, before any request.
    """
    intercept(ProcessorInputs, "get_mm_hashes", _marked_hashes)
    intercept(MultiModalHasher, "hash_kwargs", _marked_rehash)


def _marked_rehash(original: Callable[..., str], *arguments: object, **named: object) -> str:
    by_client = isinstance(first := named.get("mm_hash"), str) and first.startswith(BY_CLIENT)
    return (BY_CLIENT if by_client else "") + original(*arguments, **named)


def _marked_hashes(
    original: Callable[..., dict[str, list[str]]], inputs: ProcessorInputs, *arguments: object, **named: object
) -> dict[str, list[str]]:
    hashes = original(inputs, *arguments, **named)
    for modality, names in hashes.items():
        uuids = (inputs.mm_uuid_items or {}).get(modality) or [None] * len(names)
        items = inputs.mm_data_items[modality].get_all_items_for_hash()
        for place, (name, uuid, item) in enumerate(zip(names, uuids, items, strict=True)):
            has_uuid = uuid is not None or has_id_in_exif(getattr(item, "media", item))
            if has_uuid and name.startswith(BY_CONTENT):
                names[place] = BY_CLIENT + name
    return hashes
