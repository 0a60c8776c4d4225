"""Writes trained models' KV for TestRealKV: dump_kv.py DIRECTORY TEXT_FILE..."""

import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
TOKENS = 1024

directory, *texts = map(Path, sys.argv[1:])
for name in MODELS:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name, dtype=torch.float32)
    for text in texts:
        ids = tokenizer(text.read_text(), return_tensors="pt", truncation=True, max_length=TOKENS).input_ids
        if ids.shape[1] < TOKENS:
            sys.exit(f"{text} has fewer than {TOKENS} tokens")
        with torch.no_grad():
            cache = model(ids, use_cache=True).past_key_values
        kv = torch.stack([torch.cat([layer.keys[0], layer.values[0]], -1) for layer in cache.layers])
        _, heads, _, row = kv.shape
        for suffix, dtype in TYPES.items():
            path = directory / Path(name).name / f"{text.stem}-{heads}x{TOKENS}x{row}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            kv.to(dtype).view(torch.uint8).numpy().tofile(path)
