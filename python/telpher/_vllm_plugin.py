"""Every vLLM process loads this, whether it uses Telpher or not. So it imports neither the connector nor its checks."""

from contextlib import suppress


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # Importing the connector registers it too.
    with suppress(ValueError):
        KVConnectorFactory.register_connector("TelpherConnector", "telpher.vllm", "TelpherConnector")
