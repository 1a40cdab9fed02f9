# kubectl apply -k deploy
resources: [namespace.yaml, admission.yaml, networkpolicy.yaml, rbac.yaml]
