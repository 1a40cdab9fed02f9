package core_test

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const module = "github.com/sandbox/sandbox"

// dependencies gives, for each package's directory, all that it links.
func dependencies(t *testing.T) map[string][]string {
	listed, err := exec.CommandContext(t.Context(), "go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"/...").Output()
	require.NoError(t, err)
	all := map[string][]string{}
	for line := range strings.Lines(strings.NewReplacer(module+"/", "./", module, ".").Replace(string(listed))) {
		paths := strings.Fields(line)
		all[paths[0]] = paths[1:]
	}
	return all
}

func TestImportsRunOneWay(t *testing.T) {
	basics := []string{"./provider", "./snapshot", "./egress", "./audit", "./workspace"}
	root := slices.Concat(basics, []string{"."})
	local := []string{"./firecracker", "./gvisor", "./runc", "./wasm"}
	mayLink := map[string][]string{
		".": basics, "./provider": nil, "./wasm/wasmhttp": nil,
		"./snapshot/cloud": {"./provider", "./snapshot"}, "./workspace": {"./provider", "./snapshot"},
		"./auto":        append(local, "./provider"),
		"./interpreter": root, "./provider/providertest": append(root, "./wasm/wasmhttp"),
		"./server/e2b": append(root, "./interpreter"), "./server/mcp": append(root, "./interpreter"),
		"./sandboxtest": slices.Concat(root, local),
		"./cmd/sandbox": slices.Concat(root, local, []string{"./auto", "./interpreter", "./server/e2b", "./server/mcp", "./snapshot/cloud"}),
	}
	isPublic := func(path string) bool { return strings.HasPrefix(path, ".") && !strings.Contains(path, "/internal/") }
	for pkg, linked := range dependencies(t) {
		allowed, isListed := mayLink[pkg]
		if !isListed {
			allowed = []string{"./provider"} // as the engines, the agent and the basics do
		}
		if isPublic(pkg) && !strings.HasPrefix(pkg, "./examples/") {
			assert.Subset(t, allowed, slices.DeleteFunc(linked, func(path string) bool { return !isPublic(path) }), pkg)
		}
	}
}

func TestAProgramPaysOnlyForTheEnginesThatItImports(t *testing.T) {
	const cluster = `k8s\.io/|`
	linked := dependencies(t)
	for pkg, forbidden := range map[string]string{
		".":                   cluster + `containerd|wazero|firecracker|gvisor.dev`,
		"./wasm":              cluster + `containerd|firecracker`,
		"./runc":              cluster + `wazero|firecracker`,
		"./gvisor":            cluster + `wazero|firecracker`,
		"./cmd/sandbox-agent": cluster + `containerd|wazero|net/http`,
		"./kubernetes":        `wazero|firecracker|client-go/kubernetes `,
		"./auto":              `k8s\.io/`,
		"./cmd/sandbox":       `k8s\.io/`,
	} {
		assert.NotRegexp(t, forbidden, strings.Join(linked[pkg], " ")+" ", pkg)
	}
}
