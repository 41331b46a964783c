"""Mixed traffic through real Envoy for a long time, while everything around the picker fails or is replaced."""
