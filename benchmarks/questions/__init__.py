"""The experiments behind docs/questions.md. Each prints its tables and redraws its picture."""

from pathlib import Path

IMAGES = Path(__file__).parents[2] / "docs" / "images"
