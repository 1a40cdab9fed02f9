//go:build sandbox_kubernetes

package kubernetes_test

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/kubernetes"
)

func underBothRuntimes(t *testing.T, test func(*testing.T, kubernetes.Options)) {
	t.Run("runc", func(t *testing.T) { test(t, clustertest.Options(t)) })
	t.Run("runsc", func(t *testing.T) { test(t, clustertest.UnderRunsc(clustertest.Options(t))) })
}

func TestAPodHoldsNothingAndReachesNothing(t *testing.T) {
	underBothRuntimes(t, func(t *testing.T, opts kubernetes.Options) {
		opts.NodeSelector = map[string]string{corev1.LabelHostname: "node"}
		opts.Tolerations = []corev1.Toleration{{Key: "sandboxes", Operator: corev1.TolerationOpExists}}
		secret := egress.Secret{
			Name: "KEY", For: []string{"api.test"},
			Source: egress.Func(func(context.Context) (string, error) { return "dummy-secret", nil }),
		}
		sb := create(t, open(t, opts), sandbox.Spec{
			Env: map[string]string{"PRIVATE": "dummy-setting"}, Labels: map[string]string{"tenant": "dummy-label"},
			Egress: egress.Policy{Allow: secret.For, Secrets: []egress.Secret{secret}},
		})
		assert.Equal(t, "dummy-setting", output(t, sb, "echo $PRIVATE $KUBERNETES_SERVICE_HOST"))
		assert.Equal(t, opts.RuntimeClass != "", strings.Contains(output(t, sb, "cat /proc/version"), "gvisor"))

		text := kubectl(t, "", "get", "pod", podOf(sb), "-o", "json")
		assert.NotContains(t, text+kubectl(t, "", "logs", "--all-containers", podOf(sb)), "dummy")
		var p corev1.Pod
		require.NoError(t, json.Unmarshal([]byte(text), &p))
		assert.Equal(t, "node", p.Spec.NodeSelector[corev1.LabelHostname])
		assert.Contains(t, p.Spec.Tolerations, opts.Tolerations[0])
		assert.Empty(t, p.Spec.Containers[1].SecurityContext.Capabilities.Add)
		assert.Equal(t, "2", p.Spec.Containers[1].Resources.Limits.Cpu().String())

		assert.Equal(t, "none", output(t, sb, "ls /var/run/secrets /run/secrets 2>/dev/null || echo none"))
		assert.Equal(t, "0", output(t, sb, "echo $((0x$(awk '/^CapBnd/ {print $2}' /proc/1/status) >> 12 & 1))"),
			"not even the agent has NET_ADMIN")
		// No policy keeps a Pod from its own node.
		assert.Equal(t, "refused", output(t, sb,
			"ip link set eth0 up 2>/dev/null; nc -w 5 "+p.Status.HostIP+" 10250 </dev/null 2>/dev/null || echo refused"))
		assert.NotContains(t, output(t, sb, "ip link show eth0 2>&1 || true"), ",UP")

		assert.ErrorIs(t, sb.Mount(t.Context(), sandbox.Mount{Path: "/etc"}), errors.ErrUnsupported)
		require.NoError(t, sb.Files().WriteFile(t.Context(), "/etc/hosts", []byte("written"), 0))
		assert.Equal(t, "written", output(t, sb, "cat /etc/hosts"))

		require.NoError(t, sb.Close())
		awaitNoPods(t)
	})
}

func TestItFailsClosedWithoutAPolicy(t *testing.T) {
	refusal := func(t *testing.T, opts kubernetes.Options) error {
		_, err := try(t, open(t, opts), sandbox.Spec{})
		require.ErrorIs(t, err, errors.ErrUnsupported)
		awaitNoPods(t)
		return err
	}
	underBothRuntimes(t, func(t *testing.T, opts kubernetes.Options) {
		// To a Pod, an address that the policy does not cover looks like a cluster that ignores it.
		opts.Canary = kubectl(t, "", "get", "node", "node", "-o",
			`jsonpath={.status.addresses[?(@.type=="InternalIP")].address}`) + ":10250"
		assert.ErrorContains(t, refusal(t, opts),
			"does not enforce a NetworkPolicy on the Pod: the Pod can connect to "+opts.Canary)
	})

	opts := clustertest.Options(t)
	kubectl(t, `{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "dns"},
		"spec": {"podSelector": {}, "egress": [{"ports": [{"port": 53}]}]}}`, "create", "-f", "-")
	err := refusal(t, opts)
	kubectl(t, "", "delete", "networkpolicies", "--all")
	assert.ErrorContains(t, err, `"dns" gives sandboxes a network`)
	assert.ErrorContains(t, refusal(t, opts), "no NetworkPolicy cuts off")
}

func TestTheOwnersRightsDoNotReachANode(t *testing.T) {
	opts := clustertest.Options(t)
	const plain = `{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "x"}, "spec": {
		"automountServiceAccountToken": false, "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
		"containers": [{"image": "x", "name": "x", "securityContext": {"capabilities": {"drop": ["ALL"]}}}]}}`
	admit := func(pod string) (string, error) {
		return clustertest.TryKubectl(t, pod, "create", "--kubeconfig", opts.Kubeconfig, "--dry-run=server",
			"--validate=false", "-f", "-")
	}
	said, err := admit(plain)
	require.NoError(t, err, said)
	for before, additions := range map[string][]string{
		`"name": "x"}`: {`"annotations": {"k8s.v1.cni.cncf.io/networks": "x"}`},
		`"containers"`: {
			`"hostNetwork": true`, `"hostPID": true`, `"nodeName": "node"`, `"priorityClassName": "system-node-critical"`,
			`"volumes": [{"name": "v", "hostPath": {"path": "/"}}]`, `"volumes": [{"name": "v", "secret": {"secretName": "s"}}]`,
			`"initContainers": [{"name": "y", "image": "x", "securityContext": {"capabilities": {"drop": ["KILL"]}}}]`,
		},
		`"image"`:          {`"livenessProbe": {"tcpSocket": {"port": 80}}`, `"envFrom": [{"secretRef": {"name": "s"}}]`},
		`"capabilities"`:   {`"privileged": true`, `"seccompProfile": {"type": "Unconfined"}`},
		`"drop"`:           {`"add": ["NET_ADMIN"]`},
		`"seccompProfile"`: {`"sysctls": [{"name": "kernel.shm_rmid_forced", "value": "0"}]`},
	} {
		for _, addition := range additions {
			said, _ := admit(strings.Replace(plain, before, addition+", "+before, 1))
			assert.Contains(t, said, "ValidatingAdmissionPolicy 'sandbox-pods'", addition)
		}
	}
}

func TestOnlyGKEsOwnAnnotationsAreAdmitted(t *testing.T) {
	opts := clustertest.UnderRunsc(clustertest.Options(t))
	sb := create(t, open(t, opts), sandbox.Spec{})
	var made corev1.Pod
	require.NoError(t, json.Unmarshal([]byte(kubectl(t, "", "get", "pod", podOf(sb), "-o", "json")), &made))
	admit := func(class *string, more ...string) error {
		p := corev1.Pod{TypeMeta: made.TypeMeta, Spec: made.Spec}
		p.Name, p.Spec.NodeName, p.Spec.RuntimeClassName = "x", "", class
		p.Annotations = map[string]string{"autopilot.gke.io/warden-version": "1"}
		for _, container := range []string{"prepare", "link", "sandbox"} {
			p.Annotations["dev.gvisor.internal.seccomp."+container] = "RuntimeDefault"
		}
		for key, value := range map[string]string{
			"agent.share": "pod", "agent.type": "bind", "agent.options": "rw,rprivate",
			"shm.share": "container", "shm.type": "tmpfs", "shm.options": "rw,rprivate",
		} {
			p.Annotations["dev.gvisor.spec.mount."+key] = value
		}
		for _, entry := range more {
			key, value, _ := strings.Cut(entry, "=")
			p.Annotations[key] = value
		}
		text, err := json.Marshal(p)
		require.NoError(t, err)
		said, err := clustertest.TryKubectl(t, string(text), "create", "--kubeconfig", opts.Kubeconfig, "--dry-run=server",
			"--validate=false", "-f", "-")
		if err != nil {
			return errors.New(said)
		}
		return nil
	}
	const refusal = "a sandbox has no annotation but"
	assert.NoError(t, admit(&opts.RuntimeClass))
	assert.ErrorContains(t, admit(nil), refusal)
	for _, entry := range []string{
		"dev.gvisor.flag.host-uds=all", "dev.gvisor.spec.mount.agent.source=/", "dev.gvisor.spec.mount.other.type=bind",
		"dev.gvisor.spec.mount.shm.options=rw,rshared", "dev.gvisor.spec.mount.shm.share=shared",
		"dev.gvisor.internal.seccomp.sandbox=Unconfined", "dev.gvisor.internal.nvproxy=true", "autopilot.gke.io/other=1",
	} {
		assert.ErrorContains(t, admit(&opts.RuntimeClass, entry), refusal, entry)
	}
}

func TestTheCredentialsOfAPodAreFound(t *testing.T) {
	clustertest.Options(t)
	path := filepath.Join(t.TempDir(), "probe")
	require.NoError(t, gobuild.Build(t.Context(), "./testdata/probe", path, false))
	program, err := os.ReadFile(path)
	require.NoError(t, err)
	image := clustertest.Push(t, busybox(t, imagetest.File("probe", 0o755, string(program))), "service")
	inDefault := func(args ...string) string {
		return kubectl(t, "", append([]string{"--namespace=default"}, args...)...)
	}
	inDefault("run", "service", "--image", image, "--restart=Never",
		`--overrides={"spec": {"serviceAccountName": "sandbox-owner"}}`, "--command", "/probe")
	defer inDefault("delete", "pod", "service")
	inDefault("wait", "--for=jsonpath={.status.phase}=Succeeded", "--timeout=5m", "pod/service")
	assert.Equal(t, "filesystem <nil>", inDefault("logs", "service"))
}
