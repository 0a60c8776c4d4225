"""Continues a prompt, and saves its KV cache. Run it again, and it loads the cache instead of computing it."""

import argparse
import hashlib

import torch
from prompt_cache import PromptCache
from transformers import AutoModelForCausalLM, AutoTokenizer

import telpher


def checksum(model: torch.nn.Module) -> str:
    """A model's name does not change when its weights do."""
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", help="the text to continue; each whole run of 64 tokens is saved")
    parser.add_argument("--dir", required=True, help="where the cache is kept")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--new-tokens", type=int, default=16)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device)
    inputs = tokenizer(args.prompt, return_tensors="pt").to(device)
    tokens = inputs.input_ids[0].tolist()
    if not 0 < len(tokens) <= (most := model.config.max_position_embeddings - args.new_tokens):
        parser.error(f"the prompt has {len(tokens)} tokens: want 1 to {most}")

    with telpher.Cache(dirs=args.dir, ram_bytes=1 << 30) as cache:
        prompts = PromptCache(cache, model, weights=checksum(model), max_tokens=len(tokens), chunk_blocks=4)
        # The last token is always computed, since the first new one follows from it.
        past = prompts.restore(tokens[:-1])
        print(f"loaded {past.get_seq_length()} of {len(tokens)} tokens")
        output = model.generate(**inputs, past_key_values=past, max_new_tokens=args.new_tokens, do_sample=False)
        prompts.save(tokens, past)
    print(tokenizer.decode(output[0, len(tokens) :]))


if __name__ == "__main__":
    main()
