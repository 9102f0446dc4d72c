"""Text that people save, made the same whatever saved it."""

import re
import unicodedata
from pathlib import Path

from warmline.errors import Unavailable

MOST_BYTES = 1 << 20


def normalised(text: str) -> str:
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))).strip()


def read(path: Path) -> str:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise Unavailable(f"{path} is over the limit of {MOST_BYTES} bytes")
        return normalised(path.read_text("utf-8"))
    except OSError as error:
        raise Unavailable(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Unavailable(f"{path} is not UTF-8; save it in that encoding") from None
