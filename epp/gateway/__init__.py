"""The picker and its own Envoy, as one gateway."""
