"""OpenTelemetry. It is imported only when a collector is named."""
