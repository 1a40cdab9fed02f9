//go:build sandbox_kubernetes

package kubernetes_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/server/e2b"
)

// overlayFormat changes deploy/serve as an operator would. The test cluster also needs a volume, and a relay by which the
// server reaches the registry under the name that the node knows.
const overlayFormat = `
resources: [serve, volume.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: sandbox-serve, namespace: default}
      spec:
        template:
          spec:
            initContainers:
              - name: volume
                image: %[2]s
                command: [sh, -c, "chgrp 65532 /data; chmod 2770 /data"]
                securityContext: {runAsNonRoot: false, runAsUser: 0}
                volumeMounts: [{name: data, mountPath: /data}]
              - name: registry
                image: %[2]s
                restartPolicy: Always
                command: [sh, -c, "trap exit TERM; nc -ll -p 5000 -e nc 192.0.2.1 5000 & wait"]
            containers: [{name: serve, image: "%[1]s"}]
`

const volume = `{"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "sandbox-serve"}, "spec": {
	"capacity": {"storage": "50Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/var/serve"}}}`

const client = `
import sys, e2b
slow = dict(request_timeout=600)
if len(sys.argv) == 1:
    sb = e2b.Sandbox.create(timeout=3600, **slow)
    sb.files.write("note", "kept", **slow)
    assert "gvisor" in sb.commands.run("cat /proc/version", timeout=600, **slow).stdout
    print(sb.sandbox_id)
else:
    sb = e2b.Sandbox.connect(sys.argv[1], **slow)
    print(sb.commands.run("cat /home/user/note", timeout=600, **slow).stdout, sb.kill(**slow))
`

func buildCommand(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "sandbox")
	require.NoError(t, gobuild.Build(t.Context(), "../cmd/sandbox", path, false))
	return path
}

// deploy applies deploy/serve with the cluster's images, and returns the server's key.
func deploy(t *testing.T, inDefault func(args ...string) string) (key string) {
	opts, dir := clustertest.Options(t), t.TempDir()
	server := clustertest.DeployImage(t, "serve")
	guest := clustertest.Push(t, busybox(t, imagetest.File("bin/bash", 0o755, "#!/bin/sh\nexec sh \"$@\"")), "guest")

	require.NoError(t, os.CopyFS(filepath.Join(dir, "serve"), os.DirFS("../deploy/serve")))
	config, err := os.ReadFile(filepath.Join(dir, "serve/serve.yaml"))
	require.NoError(t, err)
	for name, text := range map[string]string{
		"kustomization.yaml": fmt.Sprintf(overlayFormat, server, clustertest.Registry(t)+"/busybox"), "volume.yaml": volume,
		"serve/serve.yaml": strings.NewReplacer("python:3.13-slim", guest,
			"registry.example/sandbox-agent:1", opts.AgentImage+"\n    overcommit: 200").Replace(string(config)),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	key = e2b.NewKey()
	inDefault("create", "secret", "generic", "sandbox-api-key", "--from-literal", "key="+key)
	inDefault("apply", "-k", dir)
	t.Cleanup(func() {
		if t.Failed() {
			said, _ := clustertest.TryKubectl(t, "", "--namespace=default", "logs", "deployment/sandbox-serve")
			t.Log(said, inDefault("get", "events"))
		}
		inDefault("delete", "-k", dir)
	})
	return key
}

func TestTheOfficialSDKUsesTheShippedDeployment(t *testing.T) {
	inDefault := func(args ...string) string {
		return kubectl(t, "", append([]string{"--namespace=default", "--request-timeout=0"}, args...)...)
	}
	key := deploy(t, inDefault)
	runClient := func(args ...string) string {
		inDefault("rollout", "status", "--timeout=8m", "deployment/sandbox-serve")
		// The cluster has nothing that would serve a Service's own address.
		address := inDefault("get", "endpointslices", "-l", "kubernetes.io/service-name=sandbox-serve", "-o",
			"jsonpath=http://{.items[0].endpoints[0].addresses[0]}:{.items[0].ports[0].port}")
		cmd := exec.CommandContext(t.Context(), testenv.SDK(t, "python/bin/python"), append([]string{"-c", client}, args...)...)
		cmd.Env = []string{"E2B_API_KEY=" + key, "E2B_API_URL=" + address, "E2B_SANDBOX_URL=" + address}
		said, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", said)
		return strings.TrimSpace(string(said))
	}
	id := runClient()
	inDefault("rollout", "restart", "deployment/sandbox-serve")
	assert.Equal(t, "kept True", runClient(id))
	awaitNoPods(t)
}

func TestTheCommandUsesACluster(t *testing.T) {
	opts, command := clustertest.Options(t), buildCommand(t)
	run := func(args ...string) string {
		cluster := fmt.Sprintf("agentImage=%s,repository=%s,overcommit=200,gpuResource=example.test/gpu,scheduleTimeout=5",
			opts.AgentImage, opts.Repository)
		cmd := exec.CommandContext(t.Context(), command, slices.Concat(
			[]string{"run", "--kubernetes", cluster, "--provider", "kubernetes", "--image", busybox(t)}, args)...)
		cmd.Env = []string{"KUBECONFIG=" + opts.Kubeconfig, "SANDBOX_STATE_DIR=" + testenv.TempDir(t)}
		said, _ := cmd.CombinedOutput()
		return string(said)
	}
	assert.Equal(t, "42\n", run("sh", "-c", "echo $((6*7))"))
	assert.Contains(t, run("--gpus", "1", "true"), "Insufficient example.test/gpu")
	awaitNoPods(t)
}
