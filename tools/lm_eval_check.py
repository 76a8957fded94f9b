"""Runs three small tasks through lm-eval's HTTP client and through its transformers back end, and compares the scores.

pip install 'lm-eval[api]' accelerate; python -m tools.lm_eval_check
"""

import json
import math
import random
import tempfile
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

from tools.live_server import LiveServer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = {
    "sums_chosen": {
        "output_type": "multiple_choice", "doc_to_choice": "{{choices}}", "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "sums_written": {
        "output_type": "generate_until", "doc_to_target": " {{choices[label]}}",
        "metric_list": [{"metric": "exact_match"}],
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 4, "do_sample": False, "temperature": 0},
    },
    "sums_read": {
        "output_type": "loglikelihood_rolling", "doc_to_target": "{{question}} {{choices[label]}}",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}  # fmt: skip


def write_tasks(folder: Path) -> None:
    rng, lines = random.Random(0), []
    for _ in range(40):
        first, second, label = rng.randint(1, 19), rng.randint(1, 19), rng.randrange(3)
        choices = [str(first + second + index - label) for index in range(3)]
        lines.append(json.dumps({"question": f"2 + 3 = 5\n{first} + {second} =", "choices": choices, "label": label}))
    (data := folder / "sums.jsonl").write_text("\n".join(lines))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}, "test_split": "train"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps(common | {"task": name, "doc_to_text": "question"} | task))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, LiveServer(MODEL, "--dtype", "float32") as server:
        write_tasks(Path(folder))
        options = {"tasks": list(TASKS), "task_manager": TaskManager(include_path=folder, include_defaults=False)}
        over_http = f"model={MODEL},base_url={server.url}/v1/completions"
        ours = lm_eval.simple_evaluate("local-completions", over_http, batch_size=8, **options)["results"]
        theirs = lm_eval.simple_evaluate(
            "hf", f"pretrained={MODEL},dtype=float32", batch_size=8, device="cpu", **options
        )
    for task, scores in theirs["results"].items():
        for metric in (name for name in scores if name.endswith(",none") and "stderr" not in name):
            print(f"{task} {metric}: {ours[task][metric]:.6f}, transformers {scores[metric]:.6f}")
            assert math.isclose(ours[task][metric], scores[metric], rel_tol=1e-4)


if __name__ == "__main__":
    main()
