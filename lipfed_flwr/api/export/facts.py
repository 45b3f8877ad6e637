"""model.json: all that the exported script needs to know of a run and of how files are read."""

import re
from typing import Any

import numpy as np

from lipfed_flwr.api.models import Models
from lipfed_flwr.config import catalog
from lipfed_flwr.config.fields import split_list
from lipfed_flwr.config.settings import Settings
from lipfed_flwr.core import files
from lipfed_flwr.core.schema import MAX_STANDARD_SCORE, CategoryColumn, ColumnSchema
from lipfed_flwr.core.site_model import SiteModel
from lipfed_flwr.core.version import __version__
from lipfed_flwr.data.images import decoding
from lipfed_flwr.data.layouts import positive_index
from lipfed_flwr.data.names import GAP_WORDS, NO_VALUE_MARKS, key_of
from lipfed_flwr.data.tables.encoding import MIN_INDICATOR_STD
from lipfed_flwr.data.tables.reading import numbers
from lipfed_flwr.data.tables.reading.sheet import missing_words
from lipfed_flwr.data.tables.reading.texts import as_texts


def facts_of(models: Models) -> dict[str, Any]:
    """`weights` numbers the models: the global one first, if there is one, and then the sites'."""
    settings, task, schema = models.settings, models.task, models.task.table
    columns, spellings = (schema.columns, schema.spellings) if schema else ({}, {})
    sites = enumerate(models.files, start=bool(models.shared))
    has_site_models = bool(models.files or models.at_nodes)
    is_public = catalog.DATASETS[settings.dataset].is_public
    return {
        "exported_by": f"lipfed-flwr {__version__}",
        "labels": task.labels,
        "positive": positive_index(task.labels, settings.positive),
        "input_shape": task.input_shape,
        # Which model serves a row
        "global": _rule(0, models.shared[1]) if models.shared else None,
        "sites": {name: _rule(number, models.of_site(name)[1]) for number, name in sites},
        "at_nodes": list(models.at_nodes),
        "has_site_models": has_site_models,
        "usual_site": models.usual_site,
        "clients": task.clients,
        "client_column": settings.client_column,
        "folders_name_sites": has_site_models and not is_public,
        # Tables
        "features": {name: _feature(rule) for name, rule in columns.items()},
        "max_standard_score": MAX_STANDARD_SCORE,
        "spellings": {
            key_of(name): {key_of(typed): meant for typed, meant in pairs.items()}
            for name, pairs in spellings.items()
        },
        "missing": {
            key: _missing(key, settings)
            for key in map(key_of, [*columns, *filter(None, [settings.client_column])])
        },
        "gap_words": sorted(GAP_WORDS),
        "no_value_marks": sorted(NO_VALUE_MARKS),
        "label": settings.label,
        "columns": split_list(settings.columns),
        "decimal": settings.decimal,
        "encoding": settings.encoding,
        "is_private": settings.is_private,
        "is_first_release": bool(schema and schema.format_version == 1),
        "table_file": files.TABLE_FILE.pattern,
        # Images
        "path_column": settings.path_column,
        "pixel_range": task.pixel_range,
        "image_suffixes": sorted(decoding.IMAGE_SUFFIXES),
        "image_formats": decoding._FORMATS,
        "max_megapixels": decoding.MAX_MEGAPIXELS,
        "ignored_files": sorted(files._LITTER),
    }


def _rule(number: int, model: SiteModel) -> dict[str, Any]:
    offsets = None if model.offsets is None else model.offsets.tolist()
    return {"weights": number, "offsets": offsets, "threshold": model.threshold}


def _feature(rule: ColumnSchema) -> dict[str, Any]:
    """A category's indicators get a `mean` and `std`, as a number has."""
    if not isinstance(rule, CategoryColumn):
        return rule.model_dump()
    shares = np.array(rule.shares)
    spread = np.maximum(np.sqrt(shares * (1 - shares)), MIN_INDICATOR_STD).tolist()
    return {"type": rule.type, "values": rule.values, "mean": rule.shares or 0, "std": spread or 1}


def _missing(key: str, settings: Settings) -> dict[str, Any]:
    words = missing_words(key, settings)
    typed = as_texts(sorted(word for word in words if re.search(r"^\W?\d", word)))
    codes = numbers.readings(typed)[0]
    return {"words": sorted(words), "numbers": codes[~np.isnan(codes)].tolist()}
