import os
import sys

if __name__ == "__main__":
    # gRPC reads this when it is imported. Its own log lines only repeat the service's errors.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    from sandbox_service.main import main

    sys.exit(main(sys.argv[1:]))
