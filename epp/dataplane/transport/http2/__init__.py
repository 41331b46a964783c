"""The default transport: gRPC on h2 and uvloop."""
