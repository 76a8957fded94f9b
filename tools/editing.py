"""Times one stream of editing, quoting and free text on any OpenAI-compatible server: python -m tools.editing URL"""

import colorsys
import inspect
import json
import sys
import time

from greenroom.cli.client import call

PASSAGE = (
    "The harbour town of Velmouth grew around a salt works that opened in 1822. Its first mayor, a cooper by trade, "
    "ordered a stone quay to be built so that barges could load at any tide. When the railway arrived in 1871, the "
    "salt trade moved inland, and the town turned to herring. The fleet reached two hundred boats before the shoals "
    "failed in the 1930s. Today the old curing sheds hold a museum, a school of boatbuilding and a weekly market, and "
    "the quay is used mostly by visiting yachts."
)
FUNCTION = '''def merge_intervals(items):
    """Merge overlapping intervals and return them in order."""
    result = []
    for start, end in sorted(items):
        if result and start <= result[-1][1]:
            previous_start, previous_end = result[-1]
            result[-1] = (previous_start, max(previous_end, end))
        else:
            result.append((start, end))
    return result
'''
SERVICE = {
    "name": "billing",
    "replicas": 3,
    "image": "registry.example/billing:1.4.2",
    "ports": [8080, 9090],
    "env": {"LOG_LEVEL": "info", "DB_HOST": "db.internal", "CACHE_SECONDS": "300"},
    "limits": {"cpu": "500m", "memory": "512Mi"},
}
MISSPELT = PASSAGE.replace("harbour", "harbuor").replace("railway", "railwy").replace("museum", "musuem")
TASKS = {
    "editing and quoting": [
        "Rewrite this function with the variable `result` renamed to `merged`. Change nothing else.\n"
        f"```python\n{FUNCTION}```",
        "Add type hints to this function and return the whole function.\n"
        f"```python\n{inspect.getsource(colorsys.rgb_to_hsv)}```",
        f"Fix the spelling mistakes in this text and return the whole text:\n{MISSPELT}",
        f"Set replicas to 5 in this JSON and return the whole JSON.\n```json\n{json.dumps(SERVICE, indent=2)}\n```",
        f"{PASSAGE}\n\nAnswer from this passage, quoting its sentences: "
        "what happened to the town after the railway arrived?",
    ],
    "free text": ["Write a short story about a robot who learns to paint.", "Explain why the sky is blue."],
}


def main(url: str) -> None:
    def ask(text: str, most: int) -> tuple[int, float]:
        body = {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": most, "temperature": 0}
        started = time.perf_counter()
        tokens = call(url, None, "/v1/chat/completions", body)["usage"]["completion_tokens"]
        return tokens, time.perf_counter() - started

    model = call(url, None, "/v1/models")["data"][0]["id"]
    ask("Say hello.", 8)
    for kind, texts in TASKS.items():
        runs = [ask(text, 128) for text in texts]
        tokens, seconds = map(sum, zip(*runs, strict=True))
        print(f"{kind}: {tokens / seconds:.1f} tokens/s; by task", *(f"{count / own:.1f}" for count, own in runs))


if __name__ == "__main__":
    main(sys.argv[1])
