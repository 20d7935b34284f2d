"""Generate text with an unmodified transformers model that is split at its attention.

On a GPU the pieces replay as CUDA graphs. Elsewhere the graphs are simulated, which shows the
same behaviour but not the speed.
"""

import argparse
import inspect
import sys
import time
from typing import Any

import torch
import torch.nn.functional as F
from rich.console import Console
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    StaticCache,
)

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
    "initializer_range": 1 / 24,
    "tie_word_embeddings": True,
    "eos_token_id": None,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompt", default="In two sentences, why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="most tokens to generate")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--compiler", choices=["inductor", "eager"], default="inductor")
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2")
    return arguments


def load(prompt: str, random_weights: bool) -> tuple[Any, Any, torch.Tensor]:
    """Returns the model, its tokenizer if it has one, and the prompt's ids.

    Weights are float32: in bfloat16, fused kernels round differently and a near tie can flip.
    """
    if random_weights:
        torch.manual_seed(0)
        ids = torch.tensor([[CONFIG["vocab_size"] - 1, *prompt.encode()]])
        return LlamaForCausalLM(LlamaConfig(**CONFIG)), None, ids
    try:
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    except OSError as error:
        sys.exit(f"Could not load {MODEL}: {error}\nWith no network, use --random-weights.")
    chat = [{"role": "user", "content": prompt}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    return model, tokenizer, inputs["input_ids"]


@torch.no_grad()
def main() -> None:
    arguments = parse_arguments()
    console = Console(markup=False, highlight=False, emoji=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, tokenizer, prompt = load(arguments.prompt, arguments.random_weights)
    model, prompt, config = model.to(device).eval(), prompt.to(device), model.config

    # Graphs are bound to the cache's address, so there is one cache, and it is reset in place.
    cache = StaticCache(config, max_cache_len=prompt.shape[1] + arguments.tokens)
    cache.early_initialization(1, config.num_key_value_heads, config.head_dim, model.dtype, device)
    is_renamed = "cache" in inspect.signature(model.forward).parameters  # Not yet in 5.17.
    state = {"cache" if is_renamed else "past_key_values": cache}

    def generate() -> tuple[list[int], float]:
        cache.reset()
        start = time.perf_counter()
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            **state,
            max_new_tokens=arguments.tokens,
            do_sample=False,
            disable_compile=True,  # transformers would otherwise add a torch.compile of its own.
        )
        tokens = output[0, prompt.shape[1] :].tolist()
        return tokens, len(tokens) / (time.perf_counter() - start)

    generate()
    expected, eager_speed = generate()

    options = {
        "split_ops": [F.scaled_dot_product_attention],
        "compiler": arguments.compiler,
        "simulate": device.type != "cuda",
    }
    with console.status("Tracing"):
        cache.reset()
        report = graphsplit.explain(model, prompt[:, :1], **state, options=options)
    console.print(report)

    # generate() calls forward. Compiling the model itself would leave that call as it is.
    model.forward = torch.compile(model.forward, backend="graphsplit", options=options)
    with console.status("Compiling and recording"):
        runs = [generate() for _ in range(3)]
    tokens, speed = runs[-1]

    console.print(tokenizer.decode(tokens, skip_special_tokens=True) if tokenizer else str(tokens))
    if any(run != expected for run, _ in runs):
        sys.exit(f"The text differs from eager's, whose token ids were {expected}.")
    stats = graphsplit.stats()
    graphs = "CUDA graphs" if device.type == "cuda" else "simulated graphs"
    console.print(f"\nSame {len(tokens)} tokens as eager.")
    console.print(f"eager: {eager_speed:.1f} tokens/s; graphsplit ({graphs}): {speed:.1f} tokens/s")
    if device.type != "cuda":
        console.print("Simulated graphs save no time: the gain needs a GPU.")
    console.print(
        f"{stats.compiles} compiles, {stats.recordings} recordings, {stats.replays} replays, "
        f"{stats.fallbacks} fallbacks"
    )


if __name__ == "__main__":
    main()
