version: v2
clean: true
plugins:
  - local: protoc-gen-ts_proto
    out: gen
    opt: [outputServices=grpc-js, esModuleInterop=true]
