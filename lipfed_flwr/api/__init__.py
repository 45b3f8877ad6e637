"""The functions and result classes that `lipfed_flwr` exports."""
