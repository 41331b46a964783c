"""Configurations for Envoy and agentgateway, as plain data."""
