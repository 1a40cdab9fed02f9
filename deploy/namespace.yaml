# Sandboxes get a namespace to themselves. Its Pod Security level cannot be
# "baseline", which has no NET_ADMIN for the container that shuts a Pod's network.
# admission.yaml takes that level's place.
apiVersion: v1
kind: Namespace
metadata:
  name: sandboxes
  labels:
    pod-security.kubernetes.io/enforce: privileged
