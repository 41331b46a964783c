"""The ext-proc exchange: messages in, replies out, with no I/O."""
