"""Apply an exported model to a table, an image or a folder of images, and print CSV.

    pip install numpy onnxruntime 'pillow>=11.3'
    python predict.py INPUT

It needs model.onnx and model.json beside it. It prints what `lipfed predict` prints, but takes only
tidy files: it refuses whatever that command might read in another way.
"""

import argparse
import csv
import io
import json
import math
import os
import re
import sys
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

# Without this, ONNX Runtime reports its use to Microsoft. It must be set before that is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Facts = dict[str, Any]
"""The content of model.json, with the command's options in place of the run's."""
Array = NDArray[Any]
Case = tuple[list[Any], str, Array]
"""One row or image: the first cells of its output, its site, and its features."""

BATCH_SIZE = 128
INVISIBLE = "[\x00-\x08\x0e-\x1f\x7f\u00ad\u200b\u200e\u200f\u2060\ufeff]"
NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"
TWO_READINGS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
DATE = r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d+)?)?)?"


class InputError(Exception):
    """The input cannot be read, or not surely as `lipfed predict` reads it."""


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


def tidy(text: str) -> str:
    text = re.sub(INVISIBLE, "", text.encode(errors="replace").decode())
    return unicodedata.normalize("NFC", " ".join(text.split()))


@cache
def key_of(name: str) -> str:
    """Return what identifies a name, whatever its case, spacing and width of letters."""
    return unicodedata.normalize("NFKC", tidy(name)).casefold()


def split_list(text: str) -> list[str]:
    items = next(csv.reader([text], skipinitialspace=True), [])
    return [item.strip() for item in items if item.strip()]


# Tables


class Table:
    """A text file with a row on each line, below a header or in the order of `columns`."""

    def __init__(self, path: Path, needed: list[str], facts: Facts) -> None:
        self.path, self.facts, self.needed = path, facts, set(map(key_of, needed))
        self.lines: list[int] = []
        self.rows: list[list[str]] = []
        lines = self._text_lines()
        self.delimiter, names, has_header = self._layout(lines[0][1], needed)
        self.names = [tidy(name) for name in names]
        self.keys = [key_of(name) for name in names]
        if twice := [key for key, count in Counter(self.keys).items() if key and count > 1]:
            raise InputError(f"{path} has two columns named '{twice[0]}'. Rename one.")
        for number, line in lines[has_header:]:
            self._add(number, self._cells(line, self.delimiter))
        if not self.rows:
            raise InputError(f"{path} has no rows of data.")
        starts_with_title = len(names) > 1 and sum(bool(c.strip()) for c in self.rows[0]) < 2
        ends = (row[-1] for row, line in zip(self.rows, self.lines, strict=True) if line <= 100)
        if not has_header and (starts_with_title or not "".join(ends).strip()):
            raise InputError(f"{path} has too few values to tell its columns apart. Add a header.")

    def _text_lines(self) -> list[tuple[int, str]]:
        advice = "Save it as CSV in UTF-8, or set --encoding."
        try:
            text = self.path.read_bytes().decode(self.facts["encoding"] or "utf-8")
        except (UnicodeError, LookupError) as error:
            raise InputError(f"Cannot read {self.path} as text ({error}). {advice}") from None
        if re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\x85]", text):
            raise InputError(f"{self.path} has control characters. {advice}")
        lines = enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), start=1)
        return [(number, line) for number, line in lines if line.strip()] or [(1, "")]

    def _cells(self, line: str, delimiter: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            return []

    def _is_header(self, cells: list[str]) -> bool:
        keys, given = set(map(key_of, cells)), self.facts["columns"]
        return self.needed <= keys or len(keys.intersection(map(key_of, given))) > len(given) / 2

    def _layout(self, line: str, needed: list[str]) -> tuple[str, list[str], bool]:
        """Return the delimiter, the columns' names, and whether the first line holds them."""
        splits = {delimiter: self._cells(line, delimiter) for delimiter in ",;\t|"}
        for delimiter, cells in splits.items():
            if self._is_header(cells):
                return delimiter, cells, True
        given, label = self.facts["columns"], key_of(self.facts["label"] or "")
        for names in (given, [name for name in given if key_of(name) != label]):
            for delimiter, cells in splits.items():
                if len(cells) == len(names) > 0:
                    return delimiter, names, False
        widest = max(splits.values(), key=len)
        found = set(map(key_of, widest))
        lacking = ", ".join([name for name in needed if key_of(name) not in found][:8])
        raise InputError(
            f"The first line of {self.path} does not name these columns: {lacking}. Start with a "
            "header, or set --columns. Separate cells with a comma, semicolon, tab or |."
        )

    def _add(self, line: int, cells: list[str]) -> None:
        if cells and not "".join(cells).strip():
            return
        if not cells:
            problem = 'has a stray quote ("), or a line break in a cell'
        elif len(cells) != len(self.keys):
            problem = f"has {len(cells)} cells, but there are {len(self.keys)} columns"
        elif self._is_header(cells):
            problem = "repeats the header"
        elif not any(map(key_of, cells[1:] or cells)) and not re.fullmatch(r"-?[\d.,]+", cells[0]):
            problem = "holds only a note"
        else:
            self.lines.append(line)
            self.rows.append(cells)
            return
        raise InputError(f"{self.path}, line {line} {problem}. Correct or remove it.")

    def place(self, name: str) -> int:
        if key_of(name) not in self.keys:
            raise InputError(f"{self.path} has no column '{name}'.")
        return self.keys.index(key_of(name))

    def texts(self, name: str) -> list[str]:
        """Return a column without stray spaces, or the marks that make a spreadsheet keep text."""

        @cache
        def cleaned(cell: str) -> str:
            text = " ".join(re.sub(INVISIBLE, "", cell).split())
            return re.sub(r"""^(?:="(.*)"|'([-+=@0-9].*))$""", r"\1\2", text)

        place = self.place(name)
        return [cleaned(row[place]) for row in self.rows]

    def refuse(self, name: str, text: str, why: str) -> NoReturn:
        line = self.lines[self.texts(name).index(text)]
        raise InputError(f"{self.path}, line {line}, column '{name}': '{text[:40]}' {why}")

    def missing(self, name: str) -> tuple[set[str], list[float]]:
        """Return the words and the numbers that stand for a missing value in a column."""
        found = self.facts["missing"][key_of(name)]
        return set(found["words"]), found["numbers"]


def lower(text: str) -> str:
    return "".join(letter.lower()[0] for letter in text)  # letter by letter, as Arrow does


def read_numbers(table: Table, name: str, rule: Facts) -> Array:
    """Return a column of numbers, or of dates as days since 1970. A missing value is NaN."""
    texts, (words, codes) = table.texts(name), table.missing(name)
    words |= set(table.facts["gap_words"])
    filled = [text for text in dict.fromkeys(texts) if lower(text) not in words]
    if rule["type"] == "date":
        values = {text: _days(table, name, text) for text in filled}
    else:
        values = _numbers(table, name, filled, rule["unit"])
        values = {text: value for text, value in values.items() if value not in codes}
    return np.array([values.get(text, math.nan) for text in texts])


def _days(table: Table, name: str, text: str) -> float:
    try:
        if re.fullmatch(DATE, text):
            return (datetime.fromisoformat(text) - datetime(1970, 1, 1)).total_seconds() / 86_400
    except ValueError:
        pass
    table.refuse(name, text, "is not a date such as 2024-01-31 or 2024-01-31 14:30. Write it so.")


def _numbers(table: Table, name: str, texts: list[str], unit: str) -> dict[str, float]:
    are_percentages = all(text.endswith("%") for text in texts)
    ending = " ?%$" if are_percentages else f" {re.escape(unit)}$"
    digits = {text: re.sub(ending, "", text) for text in texts}
    mark = "," if any("," in number for number in digits.values()) else "."
    values = {}
    for text, number in digits.items():
        plain = number.translate(str.maketrans(".,", ",.")) if mark == "," else number
        if not (re.fullmatch(NUMBER, plain) and abs(float(plain)) < 1e100):
            advice = "Write the whole column in one way, without signs for thousands."
            table.refuse(name, text, f"is not a plain number. {advice}")
        values[text] = float(plain) / (100 if are_percentages else 1)

    # 1.234 may be a thousand, unless enough cells such as 1.5, or the file, show that it is not.
    doubtful = [text for text in texts if re.fullmatch(TWO_READINGS, digits[text])]
    clear = sum(mark in number and "e" not in number.lower() for number in digits.values())
    is_shown = clear - len(doubtful) >= min(len(doubtful), 3) and not table.facts["is_private"]
    if doubtful and not (is_shown or _is_decimal_sign(table, mark)):
        advice = "Set --decimal, and use that sign in the whole file, or add a 0 to the decimals."
        table.refuse(name, doubtful[0], f"can be read in two ways. {advice}")
    return values


def _is_decimal_sign(table: Table, mark: str) -> bool:
    """Tell whether the setting, or else the delimiter, names this sign, and no cell has the other."""
    setting = table.facts["decimal"] or ("point" if table.delimiter == "," else None)
    named, other = ("point", ",") if mark == "." else ("comma", ".")
    sign = re.compile(rf"\d[{other}]|[{other}]\d|[{mark}]\d+[\s{mark}'\u2019]\d{{3}}(?!\d)")
    return setting == named and not any(sign.search(cell) for row in table.rows for cell in row)


def read_names(table: Table, name: str, known: list[str]) -> list[str]:
    """Return a column of categories or sites, spelled as in the run. A missing value is ""."""
    texts, (words, codes), facts = table.texts(name), table.missing(name), table.facts
    spellings, keys = facts["spellings"].get(key_of(name), {}), set(map(key_of, known))
    names = {}
    for text in dict.fromkeys(texts):
        found = re.fullmatch(
            r"(-?[1-9]\d*|0)(?:\.0+|,0)|(-?\d+\.\d+)e0|([\d-]{10})T00:00:00", text
        )  # 1.0 is 1
        plain = found[found.lastindex or 0] if found else unicodedata.normalize("NFC", text)
        is_number = re.fullmatch(NUMBER, text) and not re.fullmatch(TWO_READINGS, text)
        is_new = re.search(r"\d", text) and key_of(plain) not in keys | spellings.keys()
        if lower(text) in words or (is_number and float(text) in codes):
            plain = ""
        elif is_new and (facts["is_first_release"] or (codes and not is_number)):
            choices = ", ".join(filter(None, known[:20]))
            table.refuse(name, text, f"may be another spelling. Use one of: {choices}.")
        names[text] = spellings.get(key_of(plain), plain)
    if facts["is_first_release"]:
        _refuse_what_was_rewritten(table, name, names)
    return [names[text] for text in texts]


def _refuse_what_was_rewritten(table: Table, name: str, names: dict[str, str]) -> None:
    """Release 0.1.0 read some names as numbers or dates, and among those none or - as missing."""
    gaps, marks = table.facts["gap_words"], table.facts["no_value_marks"]
    filled = [text for text in names if names[text] and lower(text) not in gaps]
    are_numbers = filled and all(re.search(r"\d", text) for text in filled)
    for text in names:
        is_gap = lower(text) in marks or (are_numbers and lower(text) in gaps)
        if is_gap or re.search(rf"^({TWO_READINGS}|\d{{8}})$|\d,\d|\de0$", text):
            table.refuse(name, text, "has no fixed meaning in this run. Correct or empty it.")


def table_features(table: Table) -> Iterator[Array]:
    """Yield each row's features: first all numbers, and then all categories, one-hot."""
    numbers, categories, limit = [], [], table.facts["max_standard_score"]
    for name, rule in table.facts["features"].items():
        if rule["type"] != "category":
            scores = (read_numbers(table, name, rule) - rule["mean"]) / rule["std"]
            numbers.append(np.nan_to_num(scores).clip(-limit, limit))
            if rule["missing"]:
                numbers.append(np.isnan(scores))
        elif rule["values"]:
            known = {key_of(value): place for place, value in enumerate(rule["values"])}
            places = [known.get(key_of(n), -1) for n in read_names(table, name, rule["values"])]
            if -1 in places:
                warn(
                    f"Values of '{name}' that the model does not know, and ignores: "
                    f"{places.count(-1):,} (first: line {table.lines[places.index(-1)]})."
                )
            # The last row, for an unknown value, has no indicator set.
            indicators = np.eye(len(known) + 1, len(known))
            categories.append(((indicators - rule["mean"]) / rule["std"], places))
    dense = np.array(numbers, float).reshape(len(numbers), len(table.rows)).T
    for row, values in enumerate(dense):
        yield np.concatenate([values, *(rows[places[row]] for rows, places in categories)])


def table_sites(table: Table) -> list[str]:
    """Return each row's site, from its column or else from the name of a site's own file."""
    facts, column = table.facts, table.facts["client_column"]
    if facts["has_site_models"] and column and key_of(column) in table.keys:
        return read_names(table, column, facts["clients"])
    named = re.fullmatch(facts["table_file"], table.path.name, re.IGNORECASE)
    return [first_site([named[1]] if named else [], facts)] * len(table.rows)


def first_site(names: Iterable[str], facts: Facts) -> str:
    known = set(map(key_of, facts["clients"]))
    return next((tidy(name) for name in names if key_of(name) in known), "")


# Images


def find_images(folder: Path, facts: Facts, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith((".", "~$")) or name.lower() in facts["ignored_files"]:
            continue
        if path.is_dir():
            if path.resolve() not in above:  # a link may lead back up
                yield from find_images(path, facts, (*above, folder.resolve()))
        elif path.suffix.lower() in facts["image_suffixes"]:
            yield path
        else:
            warn(f"Left out {path}, which is not in a known image format.")


def listed_images(table: Table, name: str) -> list[Path]:
    texts = table.texts(name)
    files = [table.path.parent.absolute() / text.replace("\\", "/") for text in texts]
    for text, file in zip(texts, files, strict=True):
        if not os.path.isfile(file):
            table.refuse(name, text, "is not a file. Give its exact path, from the table's folder.")
    return files


def image_site(file: Path, source: Path, facts: Facts) -> str:
    """Return the site that a folder names, looking as far up as in SITE/LABEL/FILE."""
    if not facts["folders_name_sites"]:
        return ""
    below, labels = file.relative_to(source).parts[:-1], set(map(key_of, facts["labels"]))
    if len(below) >= 2 and key_of(below[1]) in labels:
        return tidy(below[0])
    folders = [*below, *reversed(file.absolute().parts[-3:-1])]
    return first_site((name for name in folders if key_of(name) not in labels), facts)


def read_image(path: Path, facts: Facts) -> Array:
    """Return an image upright, on white and stretched to the model's size, from 0 to 1."""
    from PIL import Image, ImageOps

    channels, size, _ = facts["input_shape"]
    limit = facts["max_megapixels"]
    Image.MAX_IMAGE_PIXELS = None  # the limit below is lower
    with Image.open(path, formats=facts["image_formats"]) as file:
        if file.width * file.height > limit * 10**6:
            raise InputError(
                f"{path} has more than {limit} megapixels. Shrink it, or move it away."
            )
        file.draft(None, (4 * size, 4 * size))
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith(("I", "F")):  # over 8 bits
        values = np.nan_to_num(np.asarray(image, dtype=np.float64))
        tops = (1, 255, 4095) if image.mode == "F" else (255, 4095)
        top = next((top for top in tops if values.max() <= top), 65_535)
        low, high = facts["pixel_range"] or (0, top)
        grey = (values.clip(low, high) - low) / (high - low) * 255
        image = Image.fromarray(grey.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
    pixels = np.asarray(image).transpose(2, 0, 1)
    if channels == 1:
        pixels = np.tensordot([0.299, 0.587, 0.114], pixels, axes=1).round()[None]
    return np.asarray(pixels / 255)


def image_cases(
    files: list[Path], kept: list[list[str]], sites: list[str], facts: Facts
) -> Iterator[Case]:
    for file, site, *cells in zip(files, sites, *kept, strict=True):
        try:
            yield [str(file), *cells], site, read_image(file, facts)
        except (OSError, SyntaxError, EOFError, ValueError):
            warn(f"Left out {file}, which is broken.")


# Predicting


def read_cases(source: Path, keep: list[str], facts: Facts) -> tuple[list[str], Iterator[Case]]:
    """Return the names of the columns that are kept, and the rows or images."""
    if not source.exists():
        raise InputError(f"{source.absolute()} does not exist. Check the path.")
    takes_images = len(facts["input_shape"]) == 3
    if takes_images and not re.fullmatch(facts["table_file"], source.name, re.IGNORECASE):
        if keep:
            raise InputError("--keep passes on a table's columns, and images have none.")
        files = list(find_images(source, facts)) if source.is_dir() else [source]
        return [], image_cases(files, [], [image_site(f, source, facts) for f in files], facts)
    if takes_images and not facts["path_column"]:
        raise InputError("This model takes images. Pass a file or a folder, or set --path-column.")
    if source.is_dir():
        raise InputError(f"{source} is a folder. This model takes one table file at a time.")

    needed = [facts["path_column"]] if takes_images else list(facts["features"])
    table = Table(source, [*needed, *keep], facts)
    kept = {
        table.names[table.place(name)]: [
            re.sub(r"^(-?\d+\.\d+)e0$", r"\1", text) for text in table.texts(name)
        ]
        for name in keep
    }
    sites = table_sites(table)
    if takes_images:
        files = listed_images(table, facts["path_column"])
        return list(kept), image_cases(files, list(kept.values()), sites, facts)
    starts = map(list, zip(table.lines, *kept.values(), strict=True))
    return list(kept), zip(starts, sites, table_features(table), strict=True)


def open_model(model: Path | bytes) -> Any:
    import onnxruntime

    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def logits_of(session: Any, features: Array, weights: int) -> Array:
    inputs = {"features": features.astype(np.float32), "weights": np.array([weights], np.int64)}
    [logits] = session.run(None, {i.name: inputs[i.name] for i in session.get_inputs()})
    return np.asarray(logits, np.float64)


def softmax(logits: Array) -> Array:
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(odds / odds.sum(axis=1, keepdims=True))


def decide(logits: Array, model: Facts, positive: int) -> Array:
    """Return the largest of z = logits + offsets or, with a threshold, the positive label where
    softmax(z)[positive] >= threshold.
    """
    shifted = logits + (model["offsets"] or 0)
    if model["threshold"] is None:
        return np.asarray(shifted.argmax(axis=1))
    return np.where(softmax(shifted)[:, positive] >= model["threshold"], positive, 1 - positive)


def why_no_model(site: str, facts: Facts) -> str:
    if key_of(site) in map(key_of, facts["at_nodes"]):
        return f"The model of {site} is at its node: export the file site-model.safetensors there."
    what = f"There is no model for the site {site}." if site else "The input names no site."
    sites = ", ".join(list(facts["sites"])[:20])
    return f"{what} To use a site's model, set --site to one of: {sites}." if sites else what


def predict(source: Path, facts: Facts, site: str | None, keep: list[str]) -> list[list[Any]]:
    """Return a header, and for each input its place, the prediction and the probabilities."""
    kept, cases = read_cases(source, keep, facts)
    session = open_model(Path(__file__).with_name("model.onnx"))
    own = {key_of(name): model for name, model in facts["sites"].items()}
    rows: list[list[Any]] = []
    without: Counter[str] = Counter()
    while batch := list(islice(cases, BATCH_SIZE)):
        rows += (cells for cells, _, _ in batch)
        sites = [site or named or facts["usual_site"] for _, named, _ in batch]
        for name in dict.fromkeys(sites):
            group = [case for case, named in zip(batch, sites, strict=True) if named == name]
            if not (model := own.get(key_of(name), facts["global"])):
                raise InputError(f"{why_no_model(name, facts)} There is no global model to use.")
            if facts["has_site_models"] and key_of(name) not in own:
                without[name] += len(group)
            logits = logits_of(session, np.stack([x for _, _, x in group]), model["weights"])
            outputs = zip(decide(logits, model, facts["positive"]), softmax(logits), strict=True)
            for (cells, _, _), (label, probabilities) in zip(group, outputs, strict=True):
                cells += [facts["labels"][label], *probabilities.round(6).tolist()]
    if not rows:
        raise InputError(f"{source} holds no image that can be read. This model takes images.")
    if site and not facts["has_site_models"]:
        warn("--site has no effect: in this run all sites use the same model.")
    for name, count in without.items():
        used = f"The global model was used for {count:,} {'row' if count == 1 else 'rows'}."
        warn(f"{used} {why_no_model(name, facts)}")

    first = "file" if len(facts["input_shape"]) == 3 else "row"
    last = ["prediction", *(f"p({label})" for label in facts["labels"])]
    return [[first, *(f"input {n}" if n in (first, *last) else n for n in kept), *last], *rows]


def defused(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    is_risky = isinstance(cell, str) and re.match(r"(?!-\d+(\.\d+)?\Z)[-=+@\t\r']", cell)
    return f"'{cell}" if is_risky else cell


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description="Apply the model, and print CSV.")
    parser.add_argument("source", metavar="INPUT", help="A table, an image or a folder of images.")
    parser.add_argument("--site", metavar="NAME", help="Use this site's model for every row.")
    parser.add_argument("--keep", type=split_list, help="Columns to pass on, such as an ID.")
    parser.add_argument("--path-column", help="For a table of images: the column of file names.")
    parser.add_argument("--columns", type=split_list, help="Names, for a file without a header.")
    parser.add_argument("--decimal", choices=["point", "comma"], help="How to read 1,234.")
    parser.add_argument("--encoding", help="Such as cp1252. Unset: the run's, or else UTF-8.")
    options = parser.parse_args(argv)
    warnings.filterwarnings("ignore", module="PIL")
    try:
        facts = json.loads(Path(__file__).with_name("model.json").read_bytes())
        facts |= {name: value for name, value in vars(options).items() if value and name in facts}
        rows = predict(Path(options.source).expanduser(), facts, options.site, options.keep or [])
    except (InputError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except ImportError as error:
        print(f"Error: {error}. Run: pip install onnxruntime 'pillow>=11.3'", file=sys.stderr)
        return 2
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(map(defused, r) for r in rows)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.getvalue().encode(encoding, "replace").decode(encoding))
    return 0


if __name__ == "__main__":
    sys.exit(main())
