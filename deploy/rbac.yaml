# All that the program which owns the sandboxes may do.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sandbox-owner
  namespace: sandboxes
rules:
  # It lists Pods to remove those of owners that have vanished.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # The agent's stream. Before Kubernetes 1.35, a WebSocket counts as a get.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [create, get]
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  # It refuses to start a Pod that no policy cuts off.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sandbox-owner
  namespace: sandboxes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: sandbox-owner
subjects:
  - kind: ServiceAccount
    name: sandbox-owner
    namespace: default
---
# It reads whether the nodes have user namespaces. Without this, set Options.UserNamespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: sandbox-owner
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: sandbox-owner
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: sandbox-owner
subjects:
  - kind: ServiceAccount
    name: sandbox-owner
    namespace: default
---
# Your service runs as this, outside the sandboxes' namespace. Change it here and above.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sandbox-owner
  namespace: default
