import os
import re
import sys

from support import ROOT, run

USE = """
import sys
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.plugins import load_general_plugins

load_general_plugins()
assert "telpher.vllm" not in sys.modules
found = KVConnectorFactory.get_connector_class(KVTransferConfig(kv_connector="TelpherConnector", kv_role="kv_both"))
assert found is sys.modules["telpher.vllm"].TelpherConnector
"""


def test_vllm_finds_the_connector_without_its_module_path(tmp_path):
    # As pip writes it, so that the checkout need not be installed.
    entry = re.search(r'entry-points."(vllm.*)"]\n(.*) = "(.*)"', (ROOT / "pyproject.toml").read_text())
    (info := tmp_path / "telpher-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: telpher\nVersion: 0\n")
    (info / "entry_points.txt").write_text(entry.expand(r"[\1]\n\2 = \3\n"))
    run(sys.executable, "-c", USE, env=os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT / 'python'}"}, timeout=300)
