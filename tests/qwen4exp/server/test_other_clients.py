"""lm-evaluation-harness and guidellm against a real server. They run where they are installed:

pip install "lm-eval[api,hf]" guidellm && pytest tests/qwen4exp/server/test_other_clients.py
"""

import importlib.util
import json
import os
import random
import subprocess
import sys

import pytest

from tests.qwen4exp.server.support import CORPUS, serving

TASK = """
task: local
dataset_path: json
dataset_kwargs: {{data_files: {{test: "{}"}}}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: answer
metric_list: [{{metric: acc}}, {{metric: acc_norm}}]
"""


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("open") / "log", checkpoint, "--device", "cpu") as server:
        yield server
        assert not {"Traceback", "Refused"} & {*server.log.split()}


def run(folder, *words):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder), "NO_PROXY": "127.0.0.1"}
    command = [sys.executable, "-m", *map(str, words)]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | offline, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()


@needs("lm_eval")
def test_lm_eval_scores_as_with_transformers(server, checkpoint, tmp_path):
    draw, words = random.Random(0), CORPUS[0].split()

    def text(most):
        return " ".join(draw.choices(words, k=draw.randint(1, most)))

    items = [
        {"question": text(30), "choices": [text(4) for _ in "abcd"], "answer": n % 4}
        for n in range(40)
    ]
    (tmp_path / "items.jsonl").write_text("\n".join(map(json.dumps, items)))
    (tmp_path / "local.yaml").write_text(TASK.format(tmp_path / "items.jsonl"))
    tokenizer = f"tokenizer={checkpoint},tokenizer_backend=huggingface"
    backends = {
        "hf": f"pretrained={checkpoint},dtype=float32",
        "local-completions": f"model=tiny,base_url={server.url}/v1/completions,{tokenizer}",
    }
    scores, likelihoods = [], []
    for name, arguments in backends.items():
        flags = "--tasks", "local", "--include_path", ".", "--device", "cpu", "--batch_size", 4
        output = "--output_path", name, "--log_samples"
        run(tmp_path, "lm_eval", "--model", name, "--model_args", arguments, *flags, *output)
        (results,), (samples,) = ((tmp_path / name).rglob(f"{x}_*") for x in ("results", "samples"))
        scores.append(json.loads(results.read_text())["results"])
        lines = map(json.loads, samples.read_text().splitlines())
        likelihoods.append([float(value) for line in lines for value, _ in line["filtered_resps"]])
    assert (scores[0], len(likelihoods[0])) == (scores[1], 160)
    assert likelihoods[1] == pytest.approx(likelihoods[0], abs=1e-3)


@needs("guidellm")
def test_guidellm_at_its_defaults(server, checkpoint, tmp_path):
    """Its sweep starts with one call at a time, and then 512 at once."""
    flags = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--tokenizer": f"kind=huggingface_auto,model={checkpoint}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=3",
        "--profile": "kind=sweep,sweep_size=2",
        "--constraint": "kind=max_requests,count=600",
        "--output": "kind=json,path=report.json",
    }
    run(tmp_path, "guidellm", "run", *(word for flag in flags.items() for word in flag))
    runs = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    assert len(runs) == 2
    for requests in (each["requests"] for each in runs):
        assert requests["errored"] == []
        assert [each["output_tokens"] for each in requests["successful"]] == [3] * 600
