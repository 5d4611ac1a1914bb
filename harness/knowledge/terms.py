"""The words under which a text is indexed and a query is looked up.

SQLite's tokenizer splits at punctuation, folds case and accents, and stems. This adds what it cannot see:
the parts and the whole of a code symbol, and words in scripts that are written without spaces.
Stored indexes depend on `indexed`, so a change to it is a change of format.
"""

import re
import unicodedata

MAX_TERMS = 64

# Thai, Lao, kana, Han and Hangul.
_UNSPACED = re.compile("[\u0e01-\u0eff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U0003ffff]+")
_NAME = re.compile(r"\w+")
_HUMP = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_")
_LANGUAGE = re.compile(r"\b([A-Za-z])(\+\+|#)(?![A-Za-z])")
_QUALIFIED = re.compile(r"\b\w{2,}(?:(?:\.|::|->)\w{2,})+")
_STOP_WORDS = frozenset(
    "a about an and any are as at be been but by can could did do does for from had has have how i if in "  # noqa: SIM905
    "into is it its me my of on or our should so some such than that the their them then there these they "
    "this those to was we were what when where which who why will with would you your".split()
)


def indexed(text: str) -> str:
    spaced, runs = _spaced(text)
    # Single characters too, since many a Chinese word is just one.
    unspaced = [term for run in runs for term in (*run, *_pairs(run))]
    return " ".join([spaced, *_symbol_forms(spaced), *unspaced])


def wanted(query: str) -> list[str]:
    """Words and phrases, free of punctuation, so none can be read as search syntax."""
    spaced, runs = _spaced(query)
    phrases = [" ".join(_words(name)) for name in _QUALIFIED.findall(spaced)]
    words = _words(" ".join([spaced, *_symbol_forms(spaced)]))
    found = [*words, *phrases, *(pair for run in runs for pair in _pairs(run) or [run])]
    terms = list(dict.fromkeys(term.lower() for term in found if term))
    return ([term for term in terms if term not in _STOP_WORDS] or terms)[:MAX_TERMS]


def literals(query: str) -> list[str]:
    """What a passage can hold letter for letter, and an embedding model may well not understand."""
    spaced, runs = _spaced(query)
    symbols = [name for name in _NAME.findall(spaced) if _HUMP.search(name)]
    pairs = [pair for run in runs for pair in _pairs(run)]
    return [text.lower() for text in (query.strip(), *symbols, *_QUALIFIED.findall(spaced), *pairs)]


def _spaced(text: str) -> tuple[str, list[str]]:
    """The text without its runs of unspaced script, and those runs."""
    text = unicodedata.normalize("NFKC", text)
    if "++" in text or "#" in text:
        text = _LANGUAGE.sub(lambda found: found[1] + ("sharp" if found[2] == "#" else "plusplus"), text)
    return (text, []) if text.isascii() else (_UNSPACED.sub(" ", text), _UNSPACED.findall(text))


def _symbol_forms(text: str) -> list[str]:
    """`load_config` and `loadConfig` both come to stand for load, config and loadconfig."""
    forms: list[str] = []
    if "_" not in text and text.islower():
        return forms
    for name in _NAME.findall(text):
        if "_" in name or not name[1:].islower():
            if "_" in name:
                forms.append(name.replace("_", ""))
            for word in name.split("_"):
                if len(parts := _HUMP.split(word)) > 1:
                    forms += parts
    return forms


def _pairs(run: str) -> list[str]:
    return [run[at : at + 2] for at in range(len(run) - 1)]


def _words(text: str) -> list[str]:
    # Not \w, which breaks a Hindi word at each vowel sign.
    return "".join(letter if unicodedata.category(letter)[0] in "LNM" else " " for letter in text).split()
