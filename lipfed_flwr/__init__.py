"""Subgroup fairness across the sites of a federation, on Flower.

The names in `__all__` are the public interface, and `docs/reference.md` describes them. Each is
imported on first use, so that the command line starts without PyTorch. `__init__.pyi` has the same
names for type checkers; it cannot be the only list, since Flower's app bundle drops it.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "api.adapt": ["adapt"],
        "api.audit": ["audit"],
        "api.dry_run": ["dry_run"],
        "api.export.folder": ["export"],
        "api.own_app": ["Audited", "audit_counts"],
        "api.report": ["report"],
        "api.results": ["Audit", "Run", "SavedSiteModel", "Sweep", "load"],
        "api.run": ["run"],
        "api.sweeps.compare": ["compare"],
        "api.sweeps.tune": ["tune"],
        "config.search": ["Search"],
        "config.settings": ["Settings"],
        "core.errors": ["InputError", "RunError"],
        "core.site_model": ["SiteModel"],
        "core.task": ["Task"],
        "core.types": ["Payload", "Weights"],
        "core.version": ["__version__"],
        "data.examples": ["Batch", "Examples"],
        "methods.fedavg": ["FedAvg", "Setup", "Update"],
        "methods.lipfed.method": ["LipFedBarrier"],
        "methods.lipfed.strategy": ["LipFed"],
        "methods.method": ["Closing", "Method"],
        "training.hooks": ["Step", "Turn"],
    },
)
