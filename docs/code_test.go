package docs

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/sandbox/sandbox/internal/specfile"
)

const module = "github.com/sandbox/sandbox"

// preamble declares the variables that the manual's fragments use without declaring them.
const preamble = `
var (
	ctx    context.Context
	t      *testing.T
	err    error
	m      *sandbox.Manager
	sb     sandbox.Sandbox
	spec   sandbox.Spec
	policy egress.Policy
	code   snapshot.ID
	text   []byte
	visit  fs.WalkDirFunc

	user, masterKey  string
	askPerson        func(ctx context.Context, name, question string) bool
	startInterpreter func(context.Context, sandbox.Sandbox) error
	bucketFor        func(namespace string) *blob.Bucket
	myengine         interface{ New() sandbox.Provider }
)
`

// imports maps the package names that a fragment may use to their paths.
func imports() map[string]string {
	byName := map[string]string{
		"sandbox": module,
		"blob":    "gocloud.dev/blob",
		"sdk":     "github.com/modelcontextprotocol/go-sdk/mcp",
	}
	add := func(prefix, list string) {
		for path := range strings.FieldsSeq(list) {
			byName[path[strings.LastIndex(path, "/")+1:]] = prefix + path
		}
	}
	add("", "context errors fmt io/fs log net/http os testing time")
	add(module+"/", `audit auto build egress egress/pgbroker firecracker gvisor interpreter kubernetes provider provider/agent
		provider/providertest runc sandboxtest server/e2b server/mcp server/preview snapshot snapshot/cloud tools wasm workspace`)
	return byName
}

// asProgram makes a Go file of a fragment, which is either statements, or one field of a Config or a Spec.
func asProgram(fragment string) string {
	if strings.HasPrefix(fragment, "package ") {
		return fragment
	}
	if field := regexp.MustCompile(`^(\w+): `).FindStringSubmatch(fragment); field != nil {
		holder := map[bool]string{true: "Spec", false: "Config"}[field[1] == "Egress"]
		fragment = fmt.Sprintf("_ = sandbox.%s{%s,\n}", holder, strings.TrimRight(fragment, ",\n"))
	}
	var file strings.Builder
	file.WriteString("package main\n")
	for name, path := range imports() {
		fmt.Fprintf(&file, "import %s %q\n", name, path)
	}
	return file.String() + preamble + "func main() {\n" + fragment + "\n}\n"
}

func TestTheYAMLLoads(t *testing.T) {
	t.Setenv("SUPPORT_KEY", "dummy-support-key-0123456789")
	eachBlock(t, "yaml", func(t *testing.T, block string) {
		if strings.Contains(block, "runs-on:") { // a workflow
			assert.NoError(t, yaml.Unmarshal([]byte(block), new(any)))
			return
		}
		path := filepath.Join(t.TempDir(), "file.yaml")
		require.NoError(t, os.WriteFile(path, []byte(block), 0o644))
		_, _, err := specfile.LoadSpec(path)
		if strings.Contains(block, "templates:") {
			_, err = specfile.LoadServer(path)
		}
		assert.NoError(t, err)
	})
}

func TestTheGoCodeCompiles(t *testing.T) {
	list := exec.CommandContext(t.Context(), "go", "list", "-export", "-f", "{{.ImportPath}}={{.Export}}")
	for _, path := range imports() {
		list.Args = append(list.Args, path)
	}
	listed, err := list.Output()
	require.NoError(t, err)
	exports, files := map[string]string{}, token.NewFileSet()
	for line := range strings.Lines(string(listed)) {
		path, export, _ := strings.Cut(strings.TrimSpace(line), "=")
		exports[path] = export
	}
	compiled := importer.ForCompiler(files, "gc", func(path string) (io.ReadCloser, error) {
		return os.Open(exports[path])
	})

	eachBlock(t, "go", func(t *testing.T, block string) {
		file, err := parser.ParseFile(files, "", asProgram(block), 0)
		require.NoError(t, err)
		checker := types.Config{Importer: compiled, Error: func(err error) {
			assert.Contains(t, err.Error(), "not used", "which is all that a fragment may get wrong")
		}}
		_, _ = checker.Check("main", files, []*ast.File{file}, nil) // each error has been seen
	})
}
