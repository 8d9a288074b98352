"""Reads a text file as an editor or a spreadsheet saved it."""

import json
import re
from pathlib import Path

from fleetd.shared.errors import UserError

_MULTIBYTE = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
_BINARY = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")


def read_text(path: Path, limit: int, notes: list[str]) -> str:
    """Lines end in \\n. Raises OSError as it comes."""
    with path.open("rb") as file:
        raw = file.read(limit + 1)
    if len(raw) > limit:
        raise UserError(f"{path}: larger than {limit // 2**20} MiB. Split it into several files.")
    if raw.startswith(_BINARY):
        raise UserError(f"{path}:1: this is a workbook or an archive, not text. Save it as CSV or plain text.")
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        text = _from_windows(path, raw, error, notes)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _from_windows(path: Path, raw: bytes, error: UnicodeDecodeError, notes: list[str]) -> str:
    line = len(raw[: error.start + 1].splitlines())
    text = raw.decode("cp1252", errors="replace")
    if error.encoding != "utf-8" or _MULTIBYTE.search(raw) or "\ufffd" in text:
        raise UserError(f"{path}:{line}: this is neither UTF-8 nor Windows-1252 text; save the file as UTF-8")
    word = re.findall(r"[\w-]{0,20}[^\x00-\x7f][\w-]{0,20}", text[max(0, error.start - 20) : error.start + 21])[0]
    notes.append(f'{path}:{line}: not UTF-8, so read as Windows-1252. If "{word}" is wrong, save it as UTF-8')
    return text
