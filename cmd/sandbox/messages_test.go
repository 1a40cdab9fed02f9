package main

import (
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAMessageIsRewrittenForTheUser(t *testing.T) {
	for _, c := range []struct{ library, user string }{
		{"sandbox: invalid spec: no image; set Spec.Image", "invalid spec: no image; set --image"},
		{`resume: sandbox: not found: sandbox "x"`, `resume: not found: sandbox "x"`},
		{"sandbox: not found: a\nsandbox: not found: b", "not found: a\nnot found: b"},
		{"sandbox: died: sandbox: out of memory", "died: out of memory"},
		{"run: sandbox: died", "run: the sandbox died"},
		{"sandbox: invalid spec: egress: invalid policy: egress: x", "invalid spec: egress: invalid policy: x"},
		{"snapshot: wrong key", "snapshot: wrong key"},
		{"snapshot: wrong key for snapshot ab", "wrong key for snapshot ab"},
		{"audit: the record is cut short", "the record is cut short"},
		{"a.sh: workspace: needs approval", "a.sh: needs approval"},
		{"create sandbox: no room", "create sandbox: no room"},
		{"Config.ShareNames needs Config.Snapshots.Key", "SANDBOX_SHARE_NAMES needs SANDBOX_KEY_FILE"},
		{"upgrade, or set Spec.FilesOnly.", "upgrade, or set --files-only."},
		{"take the files alone, or set SnapshotOptions.EvenIfMarked", "take the files alone"},
		{"larger than Config.MaxCopyOut", "larger than the limit on a copy's size"},
		{`open "a: sandbox: b Spec.Image"`, `open "a: sandbox: b Spec.Image"`},
		{"open /a/FilesOnly or MaxCache/b", "open /a/FilesOnly or MaxCache/b"},
	} {
		assert.Equal(t, c.user, forUser(c.library))
	}
}

func TestEveryFlagInAMessageExists(t *testing.T) {
	flags := runCommand().Flags()
	for field, words := range flagFor {
		if name, isFlag := strings.CutPrefix(words, "--"); isFlag {
			assert.NotNil(t, flags.Lookup(name), field)
		}
	}
}

// TestNoMessageNamesAGoField reads every string in the packages that the command links. If it fails, add the
// field to flagFor or descriptionOf.
func TestNoMessageNamesAGoField(t *testing.T) {
	files := parseLinkedSources(t)
	names := goFieldNames(files)
	require.Subset(t, slices.Collect(maps.Keys(names)), []string{"Spec.Image", "Config.MemoryDir", "EvenIfMarked"})
	word := regexp.MustCompile(`[A-Z]\w*(\.[A-Z]\w*)?`)
	rewritten := 0
	for path, file := range files {
		for _, message := range sentencesIn(file) {
			shown := forUser(message)
			if shown != message {
				rewritten++
			}
			for _, found := range word.FindAllString(shown, -1) {
				_, field, _ := strings.Cut(found, ".")
				assert.False(t, names[found] || names[field], "%s: %q names %s", path, message, found)
			}
		}
	}
	assert.NotZero(t, rewritten, "the scan sees the library's messages")
}

// parseLinkedSources parses this module's files that are built into the command, and returns them by path.
func parseLinkedSources(t *testing.T) map[string]*ast.File {
	const format = `{{if and .Module .Module.Main}}{{range .GoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{end}}`
	paths, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "-f", format, ".").Output()
	require.NoError(t, err)
	here, err := os.Getwd()
	require.NoError(t, err)
	root := filepath.Dir(filepath.Dir(here))
	files := map[string]*ast.File{}
	for line := range strings.Lines(string(paths)) {
		path := strings.TrimSpace(line)
		if path == "" {
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
		require.NoError(t, err)
		files[filepath.ToSlash(strings.TrimPrefix(path, root))] = file
	}
	return files
}

// goFieldNames returns Type.Field for each exported field of the public packages' structs, and also Field alone
// where it is made of several words, and so cannot be plain English.
func goFieldNames(files map[string]*ast.File) map[string]bool {
	severalWords := regexp.MustCompile(`^[A-Z]+[a-z]+[A-Z]`)
	names := map[string]bool{}
	for path, file := range files {
		if strings.HasPrefix(path, "/internal/") {
			continue
		}
		for node := range ast.Preorder(file) {
			spec, isType := node.(*ast.TypeSpec)
			if !isType || !spec.Name.IsExported() {
				continue
			}
			for _, field := range exportedFields(spec.Type) {
				names[spec.Name.Name+"."+field] = true
				if severalWords.MatchString(field) {
					names[field] = true
				}
			}
		}
	}
	return names
}

func exportedFields(typ ast.Expr) (names []string) {
	structType, isStruct := typ.(*ast.StructType)
	if !isStruct {
		return nil
	}
	for _, field := range structType.Fields.List {
		for _, name := range field.Names {
			if name.IsExported() {
				names = append(names, name.Name)
			}
		}
	}
	return names
}

// sentencesIn returns a file's interpreted string literals that have more than one word. Raw literals are left
// out, since they are tags, patterns and programs.
func sentencesIn(file *ast.File) (sentences []string) {
	for node := range ast.Preorder(file) {
		literal, isLiteral := node.(*ast.BasicLit)
		if !isLiteral || !strings.HasPrefix(literal.Value, `"`) {
			continue
		}
		text, _ := strconv.Unquote(literal.Value) // the parser has accepted it
		if strings.Contains(text, " ") {
			sentences = append(sentences, text)
		}
	}
	return sentences
}
