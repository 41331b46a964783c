"""What the picker costs: behind real Envoy beside its peers, and in process."""
