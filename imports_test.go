package sandbox_test

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A program pays only for the engines that it imports.
func TestImportsRunOneWay(t *testing.T) {
	const root = `(?m)^github.com/sandbox/sandbox$`
	const cluster = `k8s\.io/|`
	for pkg, forbidden := range map[string]string{
		".":                   cluster + `containerd|wazero|firecracker|gvisor.dev`,
		"./wasm":              cluster + `containerd|firecracker|` + root,
		"./runc":              cluster + `wazero|firecracker|sandbox/gvisor|` + root,
		"./gvisor":            cluster + `wazero|firecracker|sandbox/runc|` + root,
		"./cmd/sandbox-agent": cluster + `containerd|wazero|net/http|` + root,
		"./kubernetes":        `wazero|firecracker|client-go/kubernetes\n|` + root,
		"./auto":              cluster + root,
		"./cmd/sandbox":       `k8s\.io/`,
	} {
		deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", pkg).Output()
		require.NoError(t, err)
		assert.NotRegexp(t, forbidden, string(deps), pkg)
	}
}
