apiVersion: v2
name: workcell
description: An agent service that scales with its tasks, and sandboxes that run as pods.
type: application
version: 0.1.0
# For a container's `sleep` hook.
kubeVersion: ">=1.30.0-0"
