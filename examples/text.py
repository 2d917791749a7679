"""The words of a text, and the hashed character n-grams that stand for a word."""

import unicodedata
import zlib
from pathlib import Path
from pydoc_data.topics import topics

NGRAM_LENGTHS = (3, 4, 5)
MOST_NGRAMS = 32  # A longer word keeps its shortest n-grams.


def python_reference() -> str:
    """The language reference that `help()` shows, which comes with every Python."""
    return "\n".join(dict.fromkeys(topics.values()))


def read_text(path: Path, encoding: str) -> str:
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text: give its --encoding ({error})") from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters: if it is text, give its --encoding")
    return text.removeprefix("\N{BYTE ORDER MARK}")


def words_in(text: str) -> list[str]:
    """Runs of letters and accents, in any script that puts spaces between words."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{SOFT HYPHEN}", "")
    others = {ord(sign): " " for sign in set(text) if unicodedata.category(sign)[0] not in "LM"}
    return text.translate(others).split()


def ngram_rows(word: str, buckets: int) -> list[int]:
    """Rows from 1 to `buckets`, filled up with 0 to MOST_NGRAMS."""
    marked = f"<{word}>"
    ngrams = [marked] + [
        marked[i : i + n] for n in NGRAM_LENGTHS for i in range(len(marked) - n + 1)
    ]
    rows = [1 + zlib.crc32(ngram.encode()) % buckets for ngram in ngrams[:MOST_NGRAMS]]
    return rows + [0] * (MOST_NGRAMS - len(rows))
