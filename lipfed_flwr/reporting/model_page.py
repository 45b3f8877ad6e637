"""The audit's page, until `api/audit.py` takes it from `page.py`."""

from lipfed_flwr.reporting.page import audit_page

__all__ = ["audit_page"]
