# `buf generate` writes Go and Java stubs under gen/, with plugins that it finds on the PATH.
# examples/go and clients/typescript each have a template for their language alone.
version: v2
plugins:
  - local: protoc-gen-go
    out: gen/go
  - local: protoc-gen-go-grpc
    out: gen/go
  - protoc_builtin: java
    out: gen/java
  - local: grpc_java_plugin # as Debian names protoc-gen-grpc-java
    out: gen/java
