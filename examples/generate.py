"""Generate text with a transformers model in one line, and check it against eager.

On a GPU the steps replay as CUDA graphs. Elsewhere the graphs are simulated, which shows the same
behaviour but not the speed.
"""

import argparse
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

import graphsplit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# That model's sizes, for --random-weights.
CONFIG: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "eos_token_id": None,
}


def load(prompt: str, random_weights: bool) -> tuple[Any, Any, torch.Tensor]:
    """Weights are float32: in bfloat16, fused kernels round differently and a near tie can flip."""
    if random_weights:
        torch.manual_seed(0)
        ids = torch.tensor([[CONFIG["vocab_size"] - 1, *prompt.encode()]])
        return LlamaForCausalLM(LlamaConfig(**CONFIG)).eval(), str, ids
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        sys.exit(f"Could not load {MODEL}: {error}\nWith no network, use --random-weights.")
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return model, tokenizer.decode, inputs["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="In two sentences, why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="most tokens to generate")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--mode", choices=["compiled", "breakable"], default="compiled")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    model, decode, ids = load(arguments.prompt, arguments.random_weights)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, ids = model.to(device), ids.to(device)

    fast = graphsplit.wrap(model, arguments.mode, simulate=device == "cpu")

    results = []
    for name, each in [("eager", model), ("first call", fast), ("next call", fast)]:
        start = time.perf_counter()
        output = each.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=arguments.tokens
        )
        results.append(output[0, ids.shape[1] :].tolist())
        print(f"{name}: {len(results[-1]) / (time.perf_counter() - start):.1f} tokens/s")
    print(decode(results[-1]))
    if any(tokens != results[0] for tokens in results):
        sys.exit(f"The text differs from eager's, whose token ids were {results[0]}.")
    stats, graphs = graphsplit.stats(), "CUDA" if device == "cuda" else "simulated"
    print(f"Same {len(results[0])} tokens as eager.")
    print(f"{stats.replays} of {stats.calls} steps replayed {graphs} graphs.")


if __name__ == "__main__":
    main()
