"""Follows the calls that control an engine, of which some write to its weights or take its memory away."""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers import io_struct as calls

from ..connector.log import warn_of_reset
from ._link import Link
from ._loads import Loads
from ._stores import Stores

# A flush may wait for an idle engine, and is followed where it takes place.
_HARMLESS = (
    *(calls.TokenizedGenerateReqInput, calls.BatchTokenizedGenerateReqInput),
    *(calls.TokenizedEmbeddingReqInput, calls.BatchTokenizedEmbeddingReqInput),
    *(calls.AbortReq, calls.FlushCacheReqInput, calls.OpenSessionReqInput, calls.CloseSessionReqInput),
    *(calls.GetInternalStateReq, calls.GetWeightsByNameReqInput, calls.GetHiCacheL3LayoutReq),
    *(calls.ProfileReq, calls.FreezeGCReq, calls.ConfigureLoggingReq, calls.SlowDownReqInput),
    *(calls.ExpertDistributionReq, calls.UnloadLoRAAdapterReqInput, calls.ShutdownReq),
)
_ADAPTER_LOADS = (calls.LoadLoRAAdapterReqInput, calls.LoadLoRAAdapterFromTensorsReqInput)
# These count whatever they wrote, since it may have gone to weights that a kernel has packed out of sight.
_UPDATES = (
    *(calls.UpdateWeightFromDiskReqInput, calls.UpdateWeightsFromDistributedReqInput),
    *(calls.UpdateWeightsFromTensorReqInput, calls.UpdateWeightsFromIPCReqInput, calls.EndWeightUpdateReqInput),
)


class Calls:
    def __init__(self, link: Link, loads: Loads, stores: Stores) -> None:
        self._link = link
        self._loads = loads
        self._stores = stores

    def dispatch(self, dispatch: Callable[[object], Any], call: Any) -> Any:
        """After a call that it does not know, it reads all the weights."""
        link = self._link
        if isinstance(call, _HARMLESS):
            return dispatch(call)
        if isinstance(call, _ADAPTER_LOADS):
            output = dispatch(call)
            link.keys.adapters.note(call.lora_id)
            return output
        if isinstance(call, calls.ClearHiCacheReqInput):
            return self._forget()
        self._loads.cancel_all()
        self._stores.drain()
        if isinstance(call, calls.ReleaseMemoryOccupationReqInput):
            link.detach()
        elif isinstance(call, calls.RpcReqInput):
            link.watch.take_snapshot()
        output = dispatch(call)
        if not link.scheduler.weight_updater.offload_tags & {"kv_cache", "weights"}:
            link.attach()
        if isinstance(call, _UPDATES) and any(link.ranks.gather(output.success)):
            link.note_new_weights()
        else:
            link.read_weights()
        return output

    def _forget(self) -> Any:
        self._link.keys.renew()
        warn_of_reset(self._link.view.digest)
        return calls.ClearHiCacheReqOutput(success=True)

    def flush(self) -> None:
        """Whoever has written to the weights has to flush, so they are read whole."""
        link = self._link
        self._loads.cancel_all()
        link.read_weights()
        self._stores.drain()
        link.is_stale = False
