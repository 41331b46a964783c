"""`epp import`: a serving platform's manifest as our configuration and an InferencePool."""
