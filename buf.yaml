version: v2
modules:
  - path: protos
lint:
  use: [STANDARD, COMMENT_SERVICE, COMMENT_RPC, COMMENT_MESSAGE, COMMENT_ENUM]
  # Every service erases in the same way, so they share the messages of Forget.
  except: [RPC_REQUEST_RESPONSE_UNIQUE]
breaking:
  use: [FILE]
  # The release named neither. Java's is the package that it already had by default.
  except: [FILE_SAME_GO_PACKAGE, FILE_SAME_JAVA_PACKAGE]
