# `buf generate` in this folder writes the packages under workcell/gen.
version: v2
inputs:
  - directory: ../../protos
plugins:
  - local: protoc-gen-go
    out: .
    opt: module=workcell
  - local: protoc-gen-go-grpc
    out: .
    opt: module=workcell
