import os
from dataclasses import fields

from support import ROOT

from telpher.connector.metrics import CONNECTED, COUNTERS, MISSES
from telpher.connector.settings import Settings, readers_of

PAGE = """<!-- Made from the code by scripts/update-goldens. -->
# The connectors' settings and metrics

## Settings

These go in vLLM's `kv_connector_extra_config` or SGLang's `linker_extra_config`. All are optional, and an unknown one
is an error. [Paths and sizes](reports.md#values) are read as the [command](commands.md#serve) reads them.

{settings}

llm-d's names work too: {aliases}. Its threads count for each rank, and its memory in GiB.

## Metrics

Each name follows `vllm:` or `sglang:`. SGLang needs `--enable-metrics`, and has no hand-overs and no loads that join
a step. vLLM also counts hits as external ones, from `host`, `disk`, `p2p`, or for a bucket `external_unspecified`.

{metrics}
"""


def describe(setting):
    default = f" Default: `{str(setting.default).lower()}`." if isinstance(setting.default, int) else ""
    return f"- `{setting.name}`: {setting.type.__metadata__[0]}{default}"


def test_the_page_is_current():
    metrics = {f"{name}_total": meaning for name, meaning in [*COUNTERS.items(), MISSES]} | dict([CONNECTED])
    text = PAGE.format(
        settings="\n".join(map(describe, fields(Settings))),
        aliases=", ".join(f"`{name}` for `{field}`" for name, (field, _) in readers_of(1).items() if name != field),
        metrics="\n".join(f"- `telpher_{name}`: {meaning}" for name, meaning in metrics.items()),
    )
    path = ROOT / "docs/reference/connector.md"
    if os.environ.get("TELPHER_UPDATE_GOLDENS"):
        path.write_text(text)
    assert path.read_text() == text, "run scripts/update-goldens"
