"""The ClientApp that Flower configs name."""

from lipfed_flwr.engines.flower.client_app import app

__all__ = ["app"]
