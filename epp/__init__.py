"""The running picker: ext-proc, discovery, scraping, metrics, the gateway and the CLI."""
