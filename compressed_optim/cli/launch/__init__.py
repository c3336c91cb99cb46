"""Takes a command from its launcher to a transport and a device on every rank."""
