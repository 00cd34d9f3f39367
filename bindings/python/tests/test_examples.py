"""The programs that the manual shows."""

import json
import subprocess
import sys
from pathlib import Path

from conftest import need

ROOT = Path(__file__).parents[3]


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout


def test_the_short_example_runs():
    assert run("handoff.py") == "81920 bytes landed by shm\n"


def test_the_hybrid_example_moves_every_plane():
    attention, state, logits = 20 * 2 * (192 + 128) * 2, 8 * 64 * 16 * 4, 50_000 * 4
    assert run("hybrid.py") == f"{attention + state + logits} bytes landed by shm\n"


def test_kv_from_transformers_continues_in_another_process_with_the_golden_tokens():
    need("transformers")
    goldens = map(json.loads, (ROOT / "tests/goldens/smollm2.jsonl").read_text().splitlines())
    golden = min(goldens, key=lambda golden: abs(len(golden["prompt_ids"]) - 100))
    expected = golden["output_ids"][:12]
    answer = run("hugging_face.py", "--ids", json.dumps(golden["prompt_ids"]), "--max-tokens", str(len(expected)))
    assert json.loads(answer)["ids"] == expected
