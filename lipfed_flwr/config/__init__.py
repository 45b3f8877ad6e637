"""How settings are declared, resolved and checked."""
