from lipfed_flwr.api.run_result import Run as Run
from lipfed_flwr.api.sweep_result import Sweep as Sweep
from lipfed_flwr.api.sweep_result import load as load
