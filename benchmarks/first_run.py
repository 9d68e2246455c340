"""The CPU time of the first and the second `kvfuse generate`, beside transformers' pipeline.

Each run is a whole process, from its imports to its last token, with the checkpoint downloaded and
every default left as it is. The first starts from an empty store. The pipeline runs in the
checkpoint's own type and in float32, and the faster counts. All must give the same answer.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile

from fixtures.exports import SMOLLM2, checkpoint

_PIPELINE = """
import sys, transformers
model, prompt, tokens, dtype = sys.argv[1:]
answer = transformers.pipeline("text-generation", model, dtype=dtype, device="cpu")
turns = [{"role": "user", "content": prompt}]
(result,) = answer(turns, max_new_tokens=int(tokens), do_sample=False)
print(result["generated_text"][-1]["content"])
"""


def run(*arguments: str, **environment: str) -> tuple[str, float]:
    """What a Python process prints, and its user and system seconds."""

    def so_far() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, command = so_far(), [sys.executable, *arguments]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout.strip(), so_far() - start


def one_round(model: str, prompt: str, tokens: int) -> dict[str, tuple[str, float]]:
    generate = "-m", "kvfuse", "generate", model, prompt, f"--max-tokens={tokens}", "--device=cpu"
    pipeline = "-c", _PIPELINE, model, prompt, str(tokens)
    with tempfile.TemporaryDirectory() as store:
        return {
            "pipeline": run(*pipeline, "auto"),
            "pipeline, float32": run(*pipeline, "float32"),
            "kvfuse, first": run(*generate, KVFUSE_CACHE=store),
            "kvfuse, second": run(*generate, KVFUSE_CACHE=store),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help="a Hugging Face id")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=256, help="the most to generate")
    parser.add_argument("--rounds", type=int, default=3, help="each time is their median")
    args = parser.parse_args()
    checkpoint(args.model)
    rounds = [one_round(args.model, args.prompt, args.tokens) for _ in range(args.rounds)]
    seconds = {name: statistics.median(each[name][1] for each in rounds) for name in rounds[0]}
    peer = min(seconds["pipeline"], seconds["pipeline, float32"])
    print("| Run | CPU seconds | Of the faster pipeline's |\n|---|---|---|")
    for name, taken in seconds.items():
        print(f"| {name} | {taken:.2f} | {taken / peer:.2f} |")
    answers = {answer: name for each in rounds for name, (answer, _) in each.items()}
    if len(answers) > 1:
        raise SystemExit(f"The answers differ: {answers}")
    print(f"\nAll answered: {next(iter(answers))}")


if __name__ == "__main__":
    main()
