# No Pod in the namespace has a network. A sandbox's traffic goes over the
# agent's stream, which the kubelet carries, to the gateway in its owner.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: no-network
  namespace: sandboxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
