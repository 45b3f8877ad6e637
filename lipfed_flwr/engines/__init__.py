"""How a request reaches a client: in this process, on Ray, or through a SuperLink."""
