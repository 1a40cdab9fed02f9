package core_test

import (
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "rewrite testdata/linked.txt")

const module = "github.com/sandbox/sandbox"

// A listedPackage is a package of this module. In its paths, the module's own is ".".
type listedPackage struct {
	path            string
	imports, linked []string
}

func isOwn(path string) bool    { return strings.HasPrefix(path, ".") }
func isPublic(path string) bool { return isOwn(path) && !strings.Contains(path, "/internal/") }

// listPackages leaves out the examples and the tests' own programs.
func listPackages(t *testing.T) (all []listedPackage) {
	const format = `{{.ImportPath}};{{join .Imports " "}};{{join .Deps " "}}`
	listed := strings.NewReplacer(module+"/", "./", module, ".").Replace(goList(t, "-f", format, module+"/..."))
	for line := range strings.Lines(listed) {
		fields := strings.Split(line, ";")
		if !regexp.MustCompile(`^\./(examples|test|docs)\b`).MatchString(fields[0]) {
			all = append(all, listedPackage{fields[0], strings.Fields(fields[1]), strings.Fields(fields[2])})
		}
	}
	return all
}

func goList(t *testing.T, args ...string) string {
	cmd := exec.CommandContext(t.Context(), "go", append([]string{"list"}, args...)...)
	cmd.Env = append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0")
	listed, err := cmd.Output()
	require.NoError(t, err)
	return string(listed)
}

// layers holds patterns of packages, from the top down. A package imports only from its own layer and lower ones.
var layers = []string{
	`cmd/.*|sandboxtest|provider/providertest.*|internal/testutil/.*|internal/(specfile|devcontainer)`,
	`server/(e2b|mcp|ssh|preview)`,
	`tools|interpreter|auto|build|compose|templates`,
	`|firecracker|gvisor|runc|wasm.*|kubernetes|remote|provider/agent`,
	`internal/(collect|pool|process|buildhost|visit|far)`,
	`internal/(persist|gate)`,
	`internal/(capacity|engine)`,
	`internal/(description|lifecycle|telemetry|errs)`,
	`workspace|audit|egress.*|snapshot.*`,
	`internal/guest.*`,
	`internal/(engine|git)/.*|internal/search`,
	`internal/proto/.*`,
	`internal/store/.*`,
	`internal/(sys|text)/.*|internal/handle`,
	`provider`,
}

func layerOf(t *testing.T, path string) int {
	name := strings.TrimPrefix(strings.TrimPrefix(path, "."), "/")
	n := slices.IndexFunc(layers, func(pattern string) bool {
		return regexp.MustCompile("^(" + pattern + ")$").MatchString(name)
	})
	require.GreaterOrEqual(t, n, 0, "%s is in no layer", path)
	return n
}

func TestImportsRunOneWay(t *testing.T) {
	for _, pkg := range listPackages(t) {
		for _, imported := range pkg.imports {
			if isOwn(imported) {
				assert.LessOrEqual(t, layerOf(t, pkg.path), layerOf(t, imported), "%s imports %s", pkg.path, imported)
			}
		}
	}
}

func TestOnlyTheAgentLinksGuestCode(t *testing.T) {
	for _, pkg := range listPackages(t) {
		if isPublic(pkg.path) && pkg.path != "./cmd/sandbox-agent" {
			assert.NotRegexp(t, `\./internal/guest|gvisor\.dev`, strings.Join(pkg.linked, " "), pkg.path)
		}
	}
}

// TestWhatEachPublicPackageLinks makes a new dependency show in a review: it
// lists, for each public package, the other public packages and the modules that it links.
func TestWhatEachPublicPackageLinks(t *testing.T) {
	moduleOf := map[string]string{}
	const format = `{{with .Module}}{{$.ImportPath}} {{.Path}}{{end}}`
	for line := range strings.Lines(goList(t, "-deps", "-f", format, module+"/...")) {
		path, owner, _ := strings.Cut(strings.TrimSpace(line), " ")
		moduleOf[path] = owner
	}
	var got strings.Builder
	for _, pkg := range listPackages(t) {
		if !isPublic(pkg.path) {
			continue
		}
		linked := map[string]bool{}
		for _, path := range pkg.linked {
			if isPublic(path) {
				linked[path] = true
			} else if owner := moduleOf[path]; owner != "" {
				linked[owner] = true
			}
		}
		fmt.Fprintln(&got, pkg.path)
		for _, name := range slices.Sorted(maps.Keys(linked)) {
			fmt.Fprintf(&got, "\t%s\n", name)
		}
	}
	const file = "testdata/linked.txt"
	if *update {
		require.NoError(t, os.WriteFile(file, []byte(got.String()), 0o644))
	}
	assert.Equal(t, string(must(os.ReadFile(file))), got.String(), "if that is meant, run `go test ./test/core -update`")
}

func TestAProgramPaysOnlyForTheEnginesThatItImports(t *testing.T) {
	const cluster = `k8s\.io/|`
	forbidden := map[string]string{
		".":                   cluster + `containerd|wazero|firecracker|\./(gvisor|runc) `,
		"./wasm":              cluster + `containerd|firecracker`,
		"./runc":              cluster + `wazero|firecracker`,
		"./gvisor":            cluster + `wazero|firecracker`,
		"./cmd/sandbox-agent": cluster + `containerd|wazero|net/http|dbus`,
		"./kubernetes":        `wazero|firecracker|client-go/kubernetes `,
		"./auto":              `k8s\.io/`,
	}
	for _, pkg := range listPackages(t) {
		if pattern, ok := forbidden[pkg.path]; ok {
			assert.NotRegexp(t, pattern, strings.Join(pkg.linked, " ")+" ", pkg.path)
		}
	}
}
