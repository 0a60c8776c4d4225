import record
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

import telpher.vllm
from telpher.connector.metrics import CONNECTED, COUNTERS, MISSES
from telpher.connector.misses import REASONS
from telpher.connector.settings import readers_of
from telpher.vllm._keys import KeySpace

from .engine import make_config
from .rows import as_rows

VARYING = ("config.", "transformers", "vllm")


def test_record_of_the_connector():
    lines = [f"setting {name}" for name in readers_of(1)]
    lines += [f"counter vllm:telpher_{name}" for name in COUNTERS]
    lines += [f'counter vllm:telpher_{MISSES[0]}{{reason="{reason}"}}' for reason in REASONS]
    lines += [f"gauge vllm:telpher_{CONNECTED[0]}"]
    record.check("vllm.txt", lines + [f"class telpher.vllm.{name}" for name in telpher.vllm.__all__])


def test_record_of_chunk_keys(model):
    """Stored chunks are found only for as long as a prompt gives the same keys."""
    space = KeySpace(make_config(model, {}, max_model_len=512), chunk_tokens=64)
    image = MultiModalFeatureSpec(data=None, modality="image", identifier="cat", mm_position=PlaceholderRange(70, 20))
    lines = []
    for name, extras in {"plain": {}, "salted": {"cache_salt": "salt"}, "image": {"mm_features": [image]}}.items():
        chain = space.start(Request(name, list(range(1000, 1130)), SamplingParams(), None, **extras))
        chain.extend()
        lines += [f"tokens 1000 to 1129, {name}: chunk {i} of 64 is {key.hex()}" for i, key in enumerate(chain.keys)]
    assert len(lines) == 6
    record.check("vllm-keys.txt", lines)


def test_record_of_the_identity(start):
    """The model's configuration has the fields that Transformers gives it, so only one of those is recorded."""
    identity = start(**as_rows()).identity
    fields = {name: value for name, value in identity.extra.items() if not name.startswith(VARYING)}
    fields["config.vocab_size"] = identity.extra["config.vocab_size"]
    lines = [f"model {identity.model}", f"weights {identity.weights}", f"data type {identity.data_type}"]
    record.check("vllm-identity.txt", [*lines, *map(str, identity.groups), *map(" ".join, fields.items())])
