"""Real server processes, on a tiny checkpoint with a trained tokenizer and a chat template."""

import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import openai
import tokenizers
import transformers
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[3]
VOCABULARY, LONGEST = 320, 4096
CORPUS = [
    "the naïve cat 猫 sat on the café mat, 日本語 and 🐈 too . ",
    "user assistant system\n",
] * 9
TEMPLATE = (
    "{% if messages[0].role == 'assistant' %}{{ raise_exception('user goes first') }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{% endif %}"
)
SPECIAL = ["<|im_start|>", "<|im_end|>"]


def byte_level_tokenizer():
    """Qwen's kind. Most characters beyond ASCII take several of its tokens."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY - 24, special_tokens=SPECIAL, initial_alphabet=alphabet
    )
    trained.train_from_iterator(CORPUS, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained, eos_token=SPECIAL[1], chat_template=TEMPLATE
    )


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self.key = process, log, key
        self.url = self.wait_for(r"Loading, for (\S+)")[1]
        self.options = {"base_url": f"{self.url}/v1", "api_key": key or "-", "max_retries": 0}
        self.client = openai.OpenAI(**self.options)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        def found():
            has_ended, match = self.process.poll() is not None, re.search(pattern, self.log)
            assert match or not has_ended, self.log
            return match

        return eventually(found, 300)

    def call(self, path, body=None, key=None):
        """The status and the text. A body that is a dict is sent as JSON."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Authorization": f"Bearer {self.key if key is None else key}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(self.url + path, data, headers)
        request.add_header("Content-Type", "application/json")
        try:
            with opener.open(request, timeout=120) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def metrics(self):
        families = text_string_to_metric_families(self.call("/metrics")[1])
        return {
            " ".join([s.name.removeprefix("qwen4exp_"), *s.labels.values()]): s.value
            for family in families
            for s in family.samples
        }

    def is_empty(self):
        held = (
            "pool_slots_used",
            "pool_pages_used",
            "num_requests_running",
            "num_requests_waiting",
        )
        return not any(map(self.metrics().__getitem__, held))


@contextmanager
def serving(log, model, *flags, key=None, launcher=(), waits=True):
    words = ["serve", model, "--port", 0, "--dtype", "float32", "--mode", "eager", *flags]
    words += ["--served-model-name", "tiny", "alias", *(["--api-key", key] if key else [])]
    command = [sys.executable, *launcher, "-m", "qwen4exp", *map(str, words)]
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file)
    try:
        server = Server(process, log, key)
        if waits:
            server.wait_for("Ready on")
        yield server
    finally:
        for signal in (process.terminate, process.kill):
            signal()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                continue
