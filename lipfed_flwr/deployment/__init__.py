"""Setting up, checking and starting the server and the sites of a deployment."""
