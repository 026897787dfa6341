"""The file of a saved model: one JSON object, with its format's version and a checksum."""

import hashlib
import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from ordjax.design.formulas import label
from ordjax.design.stored_layout import (
    Json,
    Summaries,
    restored_layout,
    restored_summaries,
    stored_layout,
    stored_summaries,
)
from ordjax.errors import DataError, ModelError, OrdjaxError
from ordjax.fitting.fitted import Fitted
from ordjax.fitting.stored_estimates import restored_estimates, stored_estimates

FORMAT, VERSION = "ordjax model", 2
"""Every release reads all earlier versions. A file of each is kept in tests/cases."""

PathLike = str | os.PathLike[str]


def content_of(fit: Fitted, summaries: Summaries) -> Json:
    model = stored_layout(fit.layout, fit.design.frame.names)
    for term in fit.design.row_dependent:
        raise ModelError(
            f"A saved model cannot have the term {label(term)!r}, which depends on all of the "
            "fit's rows. Compute it as a column, and fit again."
        )
    return {
        "model": model | {"summaries": stored_summaries(summaries)},
        "fit": stored_estimates(fit),
    }


def write(content: Json, path: PathLike) -> None:
    """Write beside the target and then rename, so that a failure leaves any old file whole."""
    version = 2 if "between" in content["fit"] else 1  # The oldest that reads it rightly.
    document = {"format": FORMAT, "version": version, "sha256": checksum(content), **content}
    text, target = json.dumps(document, allow_nan=False), Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {str(target.parent)!r} to save the model in.")
    if target.is_dir():
        raise IsADirectoryError(f"{str(target)!r} is a folder. Name a file, such as model.json.")
    draft = target.with_name(f".ordjax-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            file.write(text + "\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: PathLike) -> tuple[Json, dict[str, Any]]:
    """The file's content, and the fields of a fit that it gives."""
    text = Path(path).read_bytes()
    try:
        content = _content(json.loads(text))
        layout = restored_layout(content["model"])
        summaries = restored_summaries(content["model"]["summaries"], layout)
        return content, restored_estimates(content["fit"], layout) | {"summaries": summaries}
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        reason = f"It is damaged, or is not JSON: {error}."
    except KeyError as error:
        reason = f"It is damaged, and lacks {error}."
    # A file can be wrong in more ways than there are kinds of error.
    except Exception as error:
        reason = str(error) if isinstance(error, OrdjaxError) else f"It is damaged: {error}."
    raise DataError(f"Cannot load {os.fspath(path)!r}. {reason}")


def checksum(content: Json) -> str:
    """Of the values, however they are spelt: other programs write 1.0 as 1, and -0.0 as 0."""

    def number(text: str) -> float:
        return float(text) + 0.0

    values = json.loads(json.dumps(content), parse_int=number, parse_float=number)
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _content(document: Json) -> Json:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DataError("It is not a model that fit.save wrote.")
    if document["version"] not in range(1, VERSION + 1):
        raise DataError(
            f"Its format has version {document['version']!r}, and this release reads up to version "
            f"{VERSION}. Upgrade ordjax to open a newer file."
        )
    content = {key: document[key] for key in ("model", "fit")}
    if document["sha256"] != checksum(content):
        raise DataError("It is damaged, or was edited: its checksum does not match. Save it again.")
    return content
