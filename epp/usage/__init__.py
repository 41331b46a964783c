"""The ledger: tokens and requests by day, tenant, key and model."""
