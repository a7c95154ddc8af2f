"""Why a command could not download, where the cause is not in the caller's list of hosts."""

import re

from workcell.sandbox import v1 as pb

# As OpenSSL, GnuTLS, Node, Go, Java and rustls say that they don't know an authority.
_UNKNOWN_AUTHORITY = re.compile(
    r"unable to get (local )?issuer certificate|self.signed certificate|unable to verify the first"
    r"|server (certificate )?verification failed|certificate issuer is unknown"
    r"|certificate of .{1,260} is not trusted"
    r"|SELF_SIGNED_CERT|UNABLE_TO_VERIFY_LEAF_SIGNATURE|UNABLE_TO_GET_ISSUER_CERT"
    r"|signed by unknown authority|PKIX path building failed|UnknownIssuer"
)
MAX_SEARCHED_CHARS = 64 * 1024
MAX_CAUSES = 3


def network_causes(ending: pb.Exit, output: str) -> list[str]:
    """Sentences. The gate can't see a failed handshake in a tunnel, so the output has to tell."""
    causes = [ending.gate_errors[host] for host in sorted(ending.gate_errors)][:MAX_CAUSES]
    if ending.reached_hosts and _UNKNOWN_AUTHORITY.search(output[-MAX_SEARCHED_CHARS:]):
        causes.append(
            "A server's certificate is from an authority that the sandbox does not trust. For a "
            "mirror or proxy with its own, the operator sets WORKCELL_SANDBOX_CA."
        )
    return causes


def unlisted_hosts(ending: pb.Exit) -> list[str]:
    """Those refused hosts that the caller can do something about."""
    return [host for host in ending.refused_hosts if host not in ending.gate_errors]
