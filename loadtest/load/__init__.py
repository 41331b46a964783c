"""Real load, through Locust. It patches the interpreter, so only `locustfile` and what it runs may import it."""
