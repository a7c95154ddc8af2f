# The types, and the code that reads replies. src/messages.ts writes requests from the descriptors.
version: v2
clean: true
inputs:
  - directory: ../../protos
plugins:
  - local: protoc-gen-ts_proto
    out: src/gen
    strategy: all
    opt:
      - env=node
      - importSuffix=.js
      - outputServices=generic-definitions
      - outputEncodeMethods=decode-only
      - outputJsonMethods=false
      - outputPartialMethods=false
      - exportCommonSymbols=false
      - stringEnums=true
      - enumsAsLiterals=true
