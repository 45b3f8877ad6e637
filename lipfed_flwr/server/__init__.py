"""The checks before a run, the round loop, who must answer, and checks on replies."""
