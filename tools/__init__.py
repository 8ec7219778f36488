"""What developers run, and is no test. None of it is installed with the package."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
