"""Where things are in the repository."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
MODELS = ROOT / "models"
TESTS = ROOT / "tests"
STORED = TESTS / "stored"
