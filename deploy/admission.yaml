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
    # Narrow these two: to your RuntimeClasses, where '' is the cluster's own runtime, and to your agent's repository.
    - name: runtimeClasses
      expression: "['', 'gvisor', 'kata']"
    - name: agentImagePrefix
      expression: "''"
    - name: containers
      expression: object.spec.containers + object.spec.?initContainers.orValue([])
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    # GKE Sandbox adds these to a Pod under gVisor before this policy sees it.
    - name: gvisorAnnotations
      expression: >-
        object.spec.?runtimeClassName.orValue('') != 'gvisor' ? [] : variables.annotations.filter(name,
          name == 'dev.gvisor.internal.nvproxy' && variables.annotations[name] == 'true' &&
            variables.containers.exists(c, 'nvidia.com/gpu' in c.?resources.?limits.orValue({})) ||
          variables.annotations[name] == 'RuntimeDefault' &&
            variables.containers.exists(c, name == 'dev.gvisor.internal.seccomp.' + c.name) ||
          object.spec.?volumes.orValue([]).exists(v,
            name == 'dev.gvisor.spec.mount.' + v.name + '.share' && variables.annotations[name] in ['container', 'pod'] ||
            name == 'dev.gvisor.spec.mount.' + v.name + '.type' && variables.annotations[name] in ['bind', 'tmpfs'] ||
            name == 'dev.gvisor.spec.mount.' + v.name + '.options' && variables.annotations[name] in ['rw,rprivate', 'ro,rprivate']))
  validations:
    - message: this RuntimeClass is not for sandboxes
      expression: object.spec.?runtimeClassName.orValue('') in variables.runtimeClasses
    - message: a sandbox shares no namespace or port with its node
      expression: >-
        !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false) && !object.spec.?hostIPC.orValue(false) &&
        variables.containers.all(c, !has(c.ports))
    - message: a sandbox has no volume but an emptyDir, no device claim and no token
      expression: >-
        object.spec.?volumes.orValue([]).all(v, has(v.emptyDir)) && !has(object.spec.resourceClaims) &&
        !object.spec.?automountServiceAccountToken.orValue(true)
    - message: a sandbox takes nothing from a Secret or a ConfigMap
      expression: variables.containers.all(c, !has(c.envFrom) && c.?env.orValue([]).all(e, !has(e.valueFrom)))
    - message: a sandbox has no probe or hook, for which the kubelet would connect from the node
      expression: variables.containers.all(c, !has(c.lifecycle) && !has(c.livenessProbe) && !has(c.readinessProbe) && !has(c.startupProbe))
    - message: a sandbox waits its turn with the scheduler
      expression: "!has(object.spec.nodeName) && !object.spec.?priorityClassName.orValue('').startsWith('system-')"
    - message: a sandbox has no annotation but an autoscaler's and GKE's, since runtimes and network plugins obey those
      expression: >-
        variables.annotations.all(name, name in variables.gvisorAnnotations || name in [
          'kubernetes.io/limit-ranger', 'karpenter.sh/do-not-disrupt', 'cluster-autoscaler.kubernetes.io/safe-to-evict',
          'autopilot.gke.io/resource-adjustment', 'autopilot.gke.io/warden-version'])
    - message: a sandbox sets no sysctl but Docker's two
      expression: >-
        object.spec.securityContext.?sysctls.orValue([]).all(s,
          s.name in ['net.ipv4.ip_unprivileged_port_start', 'net.ipv4.ping_group_range'])
    - message: a sandbox keeps its runtime's confinement
      expression: >-
        object.spec.securityContext.seccompProfile.type == 'RuntimeDefault' &&
        !has(object.spec.securityContext.seLinuxOptions) && !has(object.spec.securityContext.appArmorProfile) &&
        variables.containers.map(c, c.securityContext).all(s, !s.?privileged.orValue(false) && !has(s.procMount) &&
          !has(s.seccompProfile) && !has(s.appArmorProfile) && !has(s.seLinuxOptions))
    - message: each container drops NET_RAW and MKNOD, and only the agent's image adds any capability
      expression: >-
        variables.containers.all(c,
          ['NET_RAW', 'MKNOD'].all(name, c.securityContext.capabilities.drop.exists(dropped, dropped in [name, 'ALL'])) &&
          c.securityContext.capabilities.?add.orValue([]).all(name,
            name in ['NET_ADMIN', object.spec.?hostUsers.orValue(true) ? 'MKNOD' : 'NET_RAW'] &&
            c.name in ['prepare', 'link'] && c.image.startsWith(variables.agentImagePrefix)))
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
