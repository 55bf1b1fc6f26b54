"""Ask a real model two questions about one long text, in two processes. The second one skips the prefill."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ['What is the "with" statement used for?', 'What does the "while" statement do?']


def ask(question: str, folder: Path) -> dict:
    print(f"\nQ: {question}", flush=True)
    command = [sys.executable, "-m", "kvkeep", "run", MODEL, question, "--file", folder / "text.txt"]
    command += ["--disk", folder / "kv", "--max-new-tokens", "32", "--json"]
    process = subprocess.run(command, stdout=subprocess.PIPE)
    if process.returncode:
        sys.exit(process.returncode)
    result = json.loads(process.stdout)
    print(f"A: {result['text']}")
    return result


def main() -> None:
    print(f"{MODEL} reads a chapter of the Python reference. Each question gets a new process.")
    # The temporary folder goes beside the code, since the system's own may be held in memory.
    with tempfile.TemporaryDirectory(prefix=".scratch-", dir=Path(__file__).parent) as name:
        folder = Path(name)
        (folder / "text.txt").write_text(topics["compound"][:16_500], encoding="utf-8")
        first, second = (ask(question, folder) for question in QUESTIONS)
    print(
        f"\nThe second process reused {second['cached_tokens']:,} of {second['prompt_tokens']:,} tokens, and began to "
        f"answer in {second['ttft_s']:.2f} s instead of {first['ttft_s']:.2f} s: "
        f"{first['ttft_s'] / second['ttft_s']:.0f} times sooner."
    )


if __name__ == "__main__":
    main()
