"""Running a method on Flower: the client, the round loop and the Ray launcher."""
