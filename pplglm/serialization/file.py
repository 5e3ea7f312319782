"""Read and atomically write a saved fit's JSON file, with its format version and checksum."""

import json
import os
import shutil
from hashlib import sha256
from pathlib import Path
from uuid import uuid4

from pplglm.core.errors import DataError
from pplglm.serialization.migrations import migrate_content
from pplglm.serialization.values import Json

FORMAT_VERSION = 4


def write_fit_file(path: str | os.PathLike[str], content: Json) -> None:
    """Write ``content`` to a temporary file, and then rename that to ``path``."""
    _check_path(path)
    text = _format_json(
        {"pplglm_format": FORMAT_VERSION, "sha256": _compute_checksum(content), "fit": content}
    )
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".{uuid4().hex}.part")
    try:
        with temporary_path.open("x", encoding="ascii") as file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target_path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


def read_fit_file(path: str | os.PathLike[str]) -> Json:
    """Verify the file at ``path``, and return its content in the current format."""
    _check_path(path)
    quoted_path = repr(os.fspath(path))
    try:
        document = json.loads(Path(path).read_bytes())
    except (ValueError, RecursionError):
        raise DataError(
            f"{quoted_path} is truncated, or is not valid JSON. Restore it from a copy, or save "
            "the fit again."
        ) from None
    version = document.get("pplglm_format") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise DataError(f"{quoted_path} is not a saved fit. Give a file that fit.save() wrote.")
    if version > FORMAT_VERSION:
        raise DataError(
            f"{quoted_path} has format {version}, which is newer than this pplglm's format "
            f"{FORMAT_VERSION}. Upgrade it."
        )
    if document.get("sha256") != _compute_checksum(document.get("fit")):
        raise DataError(
            f"{quoted_path} has been altered since it was saved: its checksum does not match. "
            "Restore it from a copy, or save again."
        )
    return migrate_content(document["fit"], version)


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"path must be the name of a file; got a {type(path).__name__}.")


def _compute_checksum(content: Json) -> str:
    return sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _format_json(value: Json, indent: str = "") -> str:
    """Format ``value`` with one line for each key and long string. Numeric arrays take one line."""
    inner_indent = indent + " "
    if isinstance(value, dict) and len(value) > 1:
        lines = [
            f"{inner_indent}{json.dumps(key)}: {_format_json(item, inner_indent)}"
            for key, item in value.items()
        ]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and len(value) < 100 and any(map(_is_long_item, value)):
        lines = [inner_indent + _format_json(item, inner_indent) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)


def _is_long_item(value: object) -> bool:
    return (isinstance(value, dict) and len(value) > 1) or (
        isinstance(value, str) and len(value) > 40
    )
