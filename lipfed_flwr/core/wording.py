"""The words for each kind of `Problem`."""

from typing import NamedTuple


class Kind(NamedTuple):
    text: str
    quotes_cells: bool = False
    """Whether its facts can hold a cell, so that they stay at a deployed site."""
    stops: bool = False
    """Whether it would make a figure wrong, so that nothing goes on until the user accepts it."""


# A count and the first place follow each of these.
_LEFT_OUT = {
    "no-value": "rows without a {what}",
    "no-side": "rows without a value of '{column}'",
    "unknown-group": "{what} with a label or group that {where}",
    "validation-unused": "validation rows, which only evaluate-on = validation uses",
    "earlier-rows": "scored rows of people who also have training rows, or earlier rows",
    "copy-across-split": "copies of an image, clip or text that is on another side of the split",
    "copy-of-test-image": "training images that are also in the test set",
    "stray-site": "sites that are only a total, or a row or two without a label",
    "repeated-header": "rows that repeat the header",
    "note-row": "rows that hold only a note",
    "repeated-column": "repeats of the column '{column}'",
    "not-a-table": "files and folders that are not tables",
    "not-an-image": "files that are not in a known image format",
    "broken-image": "broken images",
    "lost-image": "rows whose image was not found",
    "not-a-clip": "files that are not WAV, FLAC, OGG or MP3",
    "broken-clip": "broken or silent clips",
    "lost-clip": "rows whose clip was not found",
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
    "missing-cell": "Rows without a value of '{column}', which the model's training rows had, so that "
    "their predictions rest on a guess",
    "long-text": "Texts of which only the first {most} characters are read",
    "long-clip": "Clips of which only the first {most} seconds are read",
    "no-id": "Rows without an ID, each taken for a person of its own",
    "on-both-sides": "Rows whose person, image, clip or text is on both sides",
    "id-at-two-sites": "IDs that train at one site and are scored at another, which flatters the "
    "results if they are the same people",
    "scored-copy": "Scored items that equal a training item, which flatters the results if they are "
    "the same cases",
}
_OPEN = {
    "same-person": "Some people seem to have several rows ({sign}). A person's rows stay on one side "
    "of a split, and count as one person. If another column tells the person, set id-column. If "
    "they are different people, add same-person to accept.",
    "shared-ids": "Some ids occur at several sites, and count as another person at each. If they are "
    "the same people, the intervals of the figures over all sites are too narrow.",
    "identifier": "The column '{column}' looks like an ID or free text, so the model does not "
    "see it. If it should, set accept to identifier:{column}. For free text, set text-column.",
    "shifted-columns": "Its values differ much from those {where} in {columns}. That is taken for a "
    "real difference.",
    "site-column": "The column '{column}' has other values at every site, so the model can tell the "
    "site from it.",
    "unused-column": "The column '{column}' is empty, or too few people share each of its values, "
    "so it is not used.",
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
    "unregistered-site": "It was set up, but its key was never registered, so it is in no figure.",
    "no-score-bins": "There is no AUC or calibration: {sites} sent no score bins.",
    "start-from-may-flatter": "The model of start-from may have trained on rows that this run scores, "
    "which would flatter the figures. Trust them only if no earlier run trained on this run's {side} "
    "rows, or on the same people.",
}
_QUOTING = {
    "notice": "{text}",
    "similar-names": "These {what} may mean the same, but count as different: {names}. If so, map "
    "them under [spellings] in a schema-file.",
    "missing-word": "These {what} are taken as typed: {names}. If one means missing, list it in "
    "missing-values.",
    "lone-label": "These labels occur at only one site, so they cannot be compared across sites: "
    "{labels}. Check that all sites spell their labels alike.",
    "unlike-schema": "The column '{column}' ({own}) is unlike the schema's ({other}). Check its units "
    "and codes.",
    "mixed-bit-depths": "It has images of over 8 bits ({own}), and some sites have none.",
}

_STOPPING = {
    "label-copy": "The column '{column}' gives the label away, as a copy of it would, so the results "
    "would flatter the model. List it in drop-columns.",
    "missing-code": "The column '{column}' has the value {value}, far from all its others, which "
    "looks like a code for a missing value. Add {value} to missing-values.",
    "measurement": "The label '{column}' is a number with {values} different values, and each would "
    "be a class of its own. Set label-threshold to cut it in two.",
    "reversed-labels": "Its labels look reversed: what goes with one label {where} goes with the "
    "other here. Check how it codes '{label}'.",
    "reversed-scores": "The model's outputs look reversed: they do clearly worse than guessing "
    "({figure}). Check how the labels and predictions are coded, and set positive to the label that "
    "the scores are for.",
    "confidence": "No score in '{column}' is under a half, so they look like confidences in the "
    "predicted label. Give the probability of '{yes}', which is 1 minus the confidence where '{no}' "
    "was predicted. Or leave out score, and set prediction.",
    "score-sum": "The probabilities in {columns} do not add up to 1 in {rows} rows. List every "
    "class's column in score, also that of a class that no row has.",
    "lost-site": "It has fewer than {least} {what}, so it would be in no figure. Complete its data, "
    "or remove it.",
    "site-in-subfolder": "It is a folder of tables, which are not read. If it is a site, put its "
    "table beside the others, under its name.",
    "absent-site": "It is registered, but did not connect within {seconds} s (node-wait). Start its "
    "node or, if it has left, run `flwr supernode unregister {node}`.",
    "trained-on": "The run was trained on this data, so the figures would flatter it. Give it cases "
    "that it has not seen. Its own report has those of its test data.",
    "started-on": "The model of start-from was trained on rows that this run would score, which would "
    "flatter it. Give both runs the same split-column, or an id-column, or leave out start-from.",
    "split-as-sites": "The folders {folders} would be taken for sites. Lay the files out as "
    "SITE/train/LABEL or, if there are no sites, set num-clients.",
}
_STOPPING_AND_QUOTING = {
    "other-codes": "The column '{column}' has other codes ({own}) than {where} ({other}). If they "
    "mean the same, spell them alike, or in a run map them under [spellings] in a schema-file.",
    "other-scale": "The column '{column}' has another scale ({own}) than {where} ({other}). Convert "
    "it to the same units or, if that stands for no value, add it to missing-values.",
    "other-labels": "It has no label ({own}) in common with site {peer} ({other}). If they mean the "
    "same, spell them alike.",
    "unseen-label": "It is held out, and has labels that no training site has ({labels}). The model "
    "cannot predict those, and their rows would be in no figure. If they mean the same as others, "
    "spell them alike.",
    "other-pixel-range": "The images have another scale ({own}) than {where} ({other}). Export them "
    "alike.",
}

KINDS = (
    {code: Kind(f"Left out {text}") for code, text in _LEFT_OUT.items()}
    | {code: Kind(text) for code, text in (_COUNTED | _OPEN).items()}
    | {code: Kind(text, quotes_cells=True) for code, text in _QUOTING.items()}
    | {code: Kind(text, stops=True) for code, text in _STOPPING.items()}
    | {
        code: Kind(text, quotes_cells=True, stops=True)
        for code, text in _STOPPING_AND_QUOTING.items()
    }
)
ACCEPTABLE = sorted({*_STOPPING, *_STOPPING_AND_QUOTING, "identifier", "same-person"})
"""What the setting `accept` can name."""
