"""Loads class names and matches different spellings of the same class."""

import re
import unicodedata
from collections.abc import Sequence

from darktorch.errors import InputError
from darktorch.files import PathLike, enumerate_nonblank_lines, normalize_path, read_text

# Darknet's coco.names uses the Pascal VOC names of four COCO classes.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_QUOTED_NAME = r"""(?:"[^"\n]*"|'[^'\n]*')"""
_NAME_LIST_PATTERN = re.compile(rf"\s*\[\s*(?:{_QUOTED_NAME}\s*+,?\s*+)++\]\s*")
_NUMBERED_NAME_PATTERN = re.compile(r"(\d{1,6})\s*:\s+(.+)")
_WIDTH_VARIANT_PATTERN = re.compile("[\u3000\uff00-\uffef]+")
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+")  # also splits camel case
_MIRRORED_WORDS = {"left": "right", "right": "left", "l": "r", "r": "l"}


def _order_numbered_names(names: list[str]) -> list[str]:
    """Return the names by class id if `names` are `id: name` lines with the ids 0 to n - 1, else `names`."""
    name_by_id = {int(match[1]): match[2] for match in map(_NUMBERED_NAME_PATTERN.fullmatch, names) if match}
    class_ids = range(len(names))
    return [name_by_id[class_id] for class_id in class_ids] if name_by_id.keys() == set(class_ids) else names


def load_classes(path: PathLike) -> list[str]:
    """Return the class names in a text file with one name per line, or with one list such as `["cat", "dog"]`."""
    text = read_text(normalize_path(path))
    if _NAME_LIST_PATTERN.fullmatch(text):
        text = "\n".join(name[1:-1] for name in re.findall(_QUOTED_NAME, text))
    lines = enumerate_nonblank_lines(text)
    names = [parse_class_name(line, f"{path}, line {line_number}") for line_number, line in lines]
    if not names:
        raise InputError(f"{path}: the file contains no class names. Write one name per line.")
    return _order_numbered_names(names)


def normalize_name(name: str) -> str:
    """Return `name` as a single line. In a names file, a line break would shift the ids of all later classes."""
    return " ".join(filter(None, map(str.strip, name.replace("\0", "").splitlines())))


def parse_class_name(text: str, location: PathLike) -> str:
    """Return the normalized class name. Raise InputError, citing `location`, if it contained undecodable bytes."""
    if "\ufffd" in text:
        raise InputError(f"{location}: the class name is not UTF-8. Save the file as UTF-8.")
    return normalize_name(text)


def normalize_width(name: str) -> str:
    """Return `name` in NFC form, with full-width and half-width characters replaced by their standard forms.

    Names with the same result differ only by input method, so they denote one class. Case and superscripts are kept.
    """
    name = _WIDTH_VARIANT_PATTERN.sub(lambda match: unicodedata.normalize("NFKC", match[0]), name)
    return unicodedata.normalize("NFC", name)


def get_name_key(name: str) -> str:
    """Return a comparison key for `name` that ignores case, width, whitespace, underscores and known synonyms."""
    key = re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())
    return _SYNONYMS.get(key, key)


def match_names(requested: Sequence[str], available: Sequence[str]) -> list[int | None]:
    """Return, for each name in `requested`, the index of the same class in `available`, or None."""
    if list(requested) == list(available):  # Duplicate names can be distinguished only by index.
        return list(range(len(available)))
    index_by_name = {name: index for index, name in enumerate(available)}
    # Matching by key would merge classes such as "a" and "A", so it applies only to names without an exact match.
    index_by_key = {get_name_key(name): index_by_name[name] for name in sorted(index_by_name.keys() - set(requested))}
    return [
        index_by_name[name] if name in index_by_name else index_by_key.pop(get_name_key(name), None)
        for name in requested
    ]


def find_mirrored_names(names: Sequence[str]) -> tuple[str, str] | None:
    """Return two names that differ only in the words left and right, or l and r, such as turn_left and turn_right."""
    name_by_words = {tuple(map(str.lower, _WORD_PATTERN.findall(name))): name for name in names}
    for words, name in name_by_words.items():
        mirrored_words = tuple(_MIRRORED_WORDS.get(word, word) for word in words)
        if mirrored_words != words and mirrored_words in name_by_words:
            return name, name_by_words[mirrored_words]
    return None
