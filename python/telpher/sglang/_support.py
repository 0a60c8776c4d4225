"""Refuses, at start-up, the engines whose cache Telpher could get wrong."""

from collections.abc import Mapping
from typing import Any


def check_engine(arguments: Mapping[str, Any], model: Any) -> None:
    """Takes the arguments as SGLang has resolved them."""
    device = arguments["device"]
    unsupported = {
        f"{device} devices, since it reaches only CUDA's memory and the host's": device not in ("cuda", "cpu"),
        "pipeline parallelism, which SGLang gives no linker": arguments["pp_size"] > 1,
        "context parallelism, since its ranks divide the tokens": max(arguments["attn_cp_size"], arguments["dcp_size"])
        > 1,
        "data-parallel attention, whose KV depends on weights that a scheduler cannot check": (
            arguments["attn_dp_size"] > 1
        ),
        "speculative decoding, since it does not keep a draft's cache": arguments["speculative_algorithm"],
        "prefill-decode disaggregation or multiplexing, whose schedulers could not recompute a failed load": (
            arguments["disaggregation_mode"] != "null" or arguments["enable_pdmux"]
        ),
        "a model whose KV depends on later tokens or on an encoder's, since no other prompt could use it": (
            arguments["dllm_algorithm"] or model.is_encoder_decoder
        ),
        "returning routed experts or an indexer's choices, which a hit would lack": (
            arguments["enable_return_routed_experts"] or arguments["enable_return_indexer_topk"]
        ),
        "--enable-unified-memory or --enable-hisparse, which move pages under a job": (
            arguments["enable_unified_memory"] or arguments["enable_hisparse"]
        ),
        "replayed windows or recurrent states, which keep state outside the pages": any(
            arguments[f"enable_{name}"]
            for name in ("encoder_swa_bounded_replay", "decoder_swa_bounded_replay", "linear_replayssm")
        ),
        "balanced, elastic, paged or prefetched weights, whose moves it cannot tell from changes": (
            arguments["enable_eplb"]
            or arguments["elastic_ep_backend"]
            or arguments["enable_paged_experts"]
            or arguments["offload_group_size"] > 0
            or arguments["dwdp_size"] > 1
        ),
    }
    if reasons := [feature for feature, present in unsupported.items() if present]:
        raise ValueError(f"Telpher does not support {'; or '.join(reasons)}")
