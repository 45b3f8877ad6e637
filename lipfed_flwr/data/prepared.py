from lipfed_flwr.training.prepared import DenseExamples, PreparedData

__all__ = ["DenseExamples", "PreparedData"]
