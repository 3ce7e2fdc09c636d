"""Where batches go: devices, hosts, sharded training state and Orbax."""
