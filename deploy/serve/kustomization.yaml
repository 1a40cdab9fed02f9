# `sandbox serve` in the cluster, for E2B's SDKs. Apply the directory above first, and name your images here and in serve.yaml.
#
#   kubectl create secret generic sandbox-api-key --from-literal key=e2b_$(openssl rand -hex 20)
#   kubectl apply -k deploy/serve
namespace: default
resources: [deployment.yaml]
images:
  - name: sandbox
    newName: registry.example/sandbox
    newTag: "1"
configMapGenerator:
  - name: sandbox-serve
    files: [serve.yaml]
