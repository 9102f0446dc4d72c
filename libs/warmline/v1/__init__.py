"""Generated gRPC stubs. Edit `protos/` and run `make stubs`."""
