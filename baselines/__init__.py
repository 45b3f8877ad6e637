"""The methods that LipFed is compared with. They use only the interface open to your own."""
