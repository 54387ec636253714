"""Hugging Face's `generate` on distilgpt2, which it downloads, beside TensorFlow with XLA and without."""

from typing import Any

import numpy as np

from . import engines
from .engines import Files
from .measure import Settings, figure, in_new_process, interleaved, print_table
from .recipes import Workload
from .speed import confine

MODEL = "distilbert/distilgpt2"
PROMPT, TOKENS = "The future of artificial intelligence is a very", 32


def report(settings: Settings) -> None:
    header = ["threads", "TensorFlow", "XLA", "ours", "ratio", 'weights="int8"', "ratio", "file / weights"]
    rows = (in_new_process(_row, settings, threads) for threads in settings.threads)
    print_table(f"Milliseconds for distilgpt2 to generate {TOKENS} tokens greedily", header, rows)


def _row(settings: Settings, threads: int) -> list[str]:
    confine(threads)
    import tensorflow as tf

    workload, weight_bytes = _workload()
    files, values = Files("distilgpt2", workload, settings), [*workload.feeds.values()]
    compiled = tf.function(workload.model, jit_compile=True)
    calls = {"tensorflow": engines.tensorflow(files, threads), "xla": lambda: compiled(*values)[0].numpy()}
    calls["ours"] = engines.ours(files, threads)
    calls["int8"] = engines.run_library(files.library("int8", weights="int8"), values, threads)
    np.testing.assert_array_equal([*calls["ours"]()], calls["tensorflow"]())
    calls["xla"]()
    plain, xla, *ours = interleaved(calls, min(settings.rounds, 3)).values()
    cells = [cell for seconds in ours for cell in (figure(seconds * 1e3), f"{seconds / min(plain, xla):.2f}")]
    size = files.library().stat().st_size / weight_bytes
    return [str(threads), figure(plain * 1e3), figure(xla * 1e3), *cells, f"{size:.3f}"]


def _workload() -> tuple[Workload, int]:
    import tensorflow as tf
    from transformers import AutoTokenizer, TFGPT2LMHeadModel

    network = TFGPT2LMHeadModel.from_pretrained(MODEL, use_safetensors=True)
    ids = np.int32([AutoTokenizer.from_pretrained(MODEL)(PROMPT)["input_ids"]])

    @tf.function(input_signature=[tf.TensorSpec(ids.shape, tf.int32, "ids")])
    def generate(ids: Any) -> list[Any]:
        return [network.generate(ids, max_new_tokens=TOKENS, pad_token_id=network.config.eos_token_id)]

    return Workload(generate, {"ids": ids}), 4 * network.count_params()
