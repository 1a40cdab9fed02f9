# The right to create a Pod is otherwise the right to take over a node. This holds
# the namespace to Pods like the library's, whoever has the owner's credentials.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: sandbox-pods
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  variables:
    - name: contexts
      expression: object.spec.containers.map(c, c.securityContext)
  validations:
    - message: a sandbox shares no namespace with its node
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
        object.spec.containers.all(c, !has(c.ports))
    - message: a sandbox has no volume but an emptyDir, and no token
      expression: object.spec.?volumes.orValue([]).all(v, has(v.emptyDir)) && !object.spec.?automountServiceAccountToken.orValue(true)
    - message: a sandbox takes nothing from a Secret or a ConfigMap
      expression: object.spec.containers.all(c, !has(c.envFrom) && c.?env.orValue([]).all(e, !has(e.valueFrom)))
    - message: a sandbox keeps its runtime's confinement
      expression: >-
        !has(object.spec.initContainers) && object.spec.securityContext.seccompProfile.type == 'RuntimeDefault' &&
        !has(object.spec.securityContext.sysctls) && !has(object.spec.securityContext.seLinuxOptions) &&
        !has(object.spec.securityContext.appArmorProfile) &&
        variables.contexts.all(s, !s.?privileged.orValue(false) && !has(s.procMount) && !has(s.seccompProfile) &&
          !has(s.appArmorProfile) && !has(s.seLinuxOptions))
    - message: only the link may add capabilities, and only NET_ADMIN and MKNOD
      expression: >-
        object.spec.containers.all(c, c.securityContext.?capabilities.?add.orValue([]).all(a, c.name == 'link' && a in ['NET_ADMIN', 'MKNOD']))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: sandbox-pods
spec:
  policyName: sandbox-pods
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: sandboxes
