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
	for pkg, forbidden := range map[string]string{
		".":                   `containerd|wazero|firecracker|gvisor.dev`,
		"./wasm":              `containerd|firecracker|` + root,
		"./runc":              `wazero|firecracker|sandbox/gvisor|` + root,
		"./gvisor":            `wazero|firecracker|sandbox/runc|` + root,
		"./cmd/sandbox-agent": `containerd|wazero|net/http|` + root,
	} {
		deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", pkg).Output()
		require.NoError(t, err)
		assert.NotRegexp(t, forbidden, string(deps), pkg)
	}
}
