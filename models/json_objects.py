"""Parses a file that must hold one JSON object."""

import json
from typing import Any

from esopt.models.errors import UserError


def parse(content: str | bytes, path: object, remedy: str) -> dict[str, Any]:
    """In bytes, a BOM and UTF-16 are detected."""
    try:
        parsed = json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). {remedy}") from error
    if not isinstance(parsed, dict):
        raise UserError(f"{path} does not hold a JSON object. {remedy}")
    return parsed
