from lipfed_flwr.api.run import dry_run as dry_run
