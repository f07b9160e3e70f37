"""One module per wire format, each with a `RequestEncoder` and a `ResponseParser`."""
