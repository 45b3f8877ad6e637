"""The words for each kind of `Problem`."""

from typing import NamedTuple


class Kind(NamedTuple):
    text: str
    quotes_cells: bool = False
    """Whether its facts can hold a cell, so that they stay at a deployed site."""


_REPEATS = (
    "If one person has several rows, some train and others are scored, which flatters the results."
)

# A count and the first place follow each of these.
_LEFT_OUT = {
    "no-value": "rows without a {what}",
    "no-side": "rows without a value of '{column}'",
    "unknown-group": "{what} with a label or group that {where}",
    "validation-unused": "validation rows, which only evaluate-on = validation uses",
    "earlier-rows": "test rows of people who also have earlier rows",
    "copy-across-split": "copies of an image that is on another side of the split",
    "copy-of-test-image": "training images that are also in the test set",
    "small-site": "sites with fewer than {least} {what}",
    "repeated-header": "rows that repeat the header",
    "note-row": "rows that hold only a note",
    "repeated-column": "repeats of the column '{column}'",
    "not-a-table": "files and folders that are not tables",
    "not-an-image": "files that are not in a known image format",
    "broken-image": "broken images",
    "lost-image": "rows whose image was not found",
    "loose-file": "files outside a SITE/LABEL folder",
    "loose-folder": "folders beside train and test",
    "misnamed-image": "images not named AGE_GENDER_RACE_DATE",
}
_COUNTED = {
    "windows-1252": "Text read as Windows-1252 (if names look wrong, set encoding)",
    "short-row": "Rows that end early, filled with missing values",
    "renamed-column": "Files whose second '{column}' is read as '{column}.{number}'",
    "unreadable-cell": "Cells of '{column}' taken as missing (fix them, or set decimal or date-order)",
    "bound": "Cells of '{column}' with a bound, where <8 is taken as 8",
    "no-percent-sign": "Cells of '{column}' without the % that others have, where 94% is taken as 0.94",
    "short-year": "Cells of '{column}' with two-digit years, read as 1930 to 2029",
    "unknown-category": "Values of '{column}' that the model does not know, and ignores",
    "no-id": "Rows without an ID, each taken for a person of its own",
    "on-both-sides": "Rows whose person or image is on both sides",
    "id-at-two-sites": "IDs that train at one site and are scored at another, which flatters the "
    "results if they are the same people",
    "scored-copy": "Scored items that equal a training item, which flatters the results if they are "
    "the same cases",
    "split-as-sites": "Folders taken as sites (for a split, use SITE/train/LABEL or set num-clients)",
}
_OPEN = {
    "repeated-ids": f"Values repeat in {{columns}}, which looks like an ID. {_REPEATS} Set id-column.",
    "repeated-rows": f"{{rows}} rows repeat an earlier row, or nearly so, at {{sites}}. {_REPEATS} Set "
    "id-column, or remove the repeats.",
    "shared-ids": "Some ids occur at several sites, and count as another person at each. If they are "
    "the same people, the intervals of the figures over all sites are too narrow.",
    "identifier": "The column '{column}' looks like an ID or free text, from which a model can learn "
    "nothing that holds for new rows. List it in drop-columns.",
    "label-copy": "The column '{column}' gives the label away, as a copy of it would, and the results "
    "will flatter the model. List it in drop-columns.",
    "unused-column": "The column '{column}' is empty, or has no value twice, so it is not used.",
    "many-categories": "Only the {most} commonest values of the column '{column}' are used.",
    "several-answers": "The column '{column}' has cells such as 1,2, which are taken as several "
    "answers. List it in categorical to confirm that, or set decimal to comma if they are numbers.",
    "empty-column": "The column '{column}' is empty or nearly so, but not {where}.",
    "not-in-schema": "Columns that the schema lacks are not used: {columns}.",
    "measured-schema": "The schema seems to hold means or shares that were measured on the data. No "
    "noise covers them. Put public ranges in their place, and delete the shares.",
    "one-label": "These sites train on only one label: {sites}.",
    "random-transform": "The data has a random transform. Each item is read once, so one draw is used "
    "in all epochs, and in scoring too. Return the items without it.",
    "grey-images": "These sites have grey images, while the others have colour: {sites}.",
    "no-pixel-range": "The run keeps no scale for images of over 8 bits, so each is scaled on its own.",
    "missing-sites": "These sites did not answer, and are in no figure: {sites}. One of them may be "
    "the one that is served worst.",
    "no-score-bins": "There is no AUC or calibration: {sites} sent no score bins.",
    "trained-on": "The run was trained on most of this data, so these figures flatter it.",
    "reversed-scores": "The scores are higher for '{no}' than for '{yes}' (AUC {auc}). Check that "
    "they are the probability of '{yes}'.",
    "start-from-may-flatter": "The model of start-from may have trained on rows that this run scores, "
    "which would flatter the figures. Trust them only if no earlier run trained on this run's {side} "
    "rows, or on the same people.",
}
_QUOTING = {
    "notice": "{text}",
    "other-codes": "The column '{column}' has other codes ({own}) than {where} ({other}). If they "
    "mean the same, map them under [spellings] in a schema-file.",
    "other-scale": "The column '{column}' has another scale or other codes ({own}) than {where} "
    "({other}). Check its units.",
    "similar-names": "These {what} may mean the same, but count as different: {names}. If so, map "
    "them under [spellings] in a schema-file.",
    "missing-word": "These {what} are taken as typed: {names}. If one means missing, list it in "
    "missing-values.",
    "lone-label": "These labels occur at only one site, so they cannot be compared across sites: "
    "{labels}. Check that all sites spell their labels alike.",
    "other-labels": "The sites {first} and {second} have no label in common. If they mean the same, "
    "spell them alike.",
    "other-pixel-range": "The images have another scale ({own}) than {where} ({other}). Export them "
    "alike.",
    "mixed-bit-depths": "It has images of over 8 bits ({own}), and some sites have none.",
}

KINDS = (
    {code: Kind(f"Left out {text}") for code, text in _LEFT_OUT.items()}
    | {code: Kind(text) for code, text in (_COUNTED | _OPEN).items()}
    | {code: Kind(text, quotes_cells=True) for code, text in _QUOTING.items()}
)
