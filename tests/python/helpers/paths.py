"""Places in the checkout."""

from pathlib import Path

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parents[1]
FIXTURES = TESTS / "fixtures"
SCRIPTS = TESTS / "scripts"
