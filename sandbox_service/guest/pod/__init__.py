"""The programs that run beside the guest in a Kubernetes pod."""
