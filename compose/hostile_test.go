package compose_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/compose"
)

// repeat formats each number from 1 to n, with the number before it as the second argument.
func repeat(n int, format string) string {
	var text strings.Builder
	for i := 1; i <= n; i++ {
		fmt.Fprintf(&text, format, i, i-1)
	}
	return text.String()
}

func TestExtendsStaysInsideThroughALinkedDirectory(t *testing.T) {
	top := t.TempDir()
	dir := filepath.Join(top, "project")
	require.NoError(t, os.Mkdir(dir, 0o755))
	require.NoError(t, os.Symlink(".", filepath.Join(dir, "here")))
	require.NoError(t, os.WriteFile(filepath.Join(top, "outside.yaml"), []byte("services: {base: {image: outside}}"), 0o644))
	file := filepath.Join(dir, "compose.yaml")
	text := fmt.Sprintf("services: {web: {extends: {service: base, file: '%s/here/../outside.yaml'}}}", dir)
	require.NoError(t, os.WriteFile(file, []byte(text), 0o644))
	_, err := compose.Load(t.Context(), compose.Options{Files: []string{file}})
	assert.ErrorIs(t, err, fs.ErrNotExist, "it is looked for inside")
}

func TestASmallProjectCannotCostMuch(t *testing.T) {
	const web = "services: {web: {image: web}}\n"
	long := strings.Repeat("x", 100_000)
	aliases := "x-a: &a " + long + "\nx-b: [" + strings.Repeat("*a,", 500) + "]\n" + web
	var dense strings.Builder
	for i := range 24 {
		fmt.Fprintf(&dense, "  s%d: {image: web, depends_on: [%s]}\n", i, repeat(i, "s%[2]d,"))
	}
	for name, files := range map[string]map[string]string{
		"variables that double":  {"compose.yaml": web, ".env": "A0=x\n" + repeat(26, "A%d=$A%[2]d$A%[2]d\n")},
		"a variable used often":  {"compose.yaml": web + "x-a: " + strings.Repeat("$A", 500), ".env": "A=" + long},
		"a variable given often": {"compose.yaml": "services: {web: {image: web, environment: [" + strings.Repeat("A,", 500) + "]}}", ".env": "A=" + long},
		"defaults in a row":      {"compose.yaml": web + "x-a: " + strings.Repeat("${A:-}", 2000)},
		"defaults in .env":       {"compose.yaml": web, ".env": "B=" + strings.Repeat("${A:-}", 2000)},
		"a file read often":      {"compose.yaml": "services: {web: {image: web, env_file: [" + repeat(500, "x%[1]d/../a,") + "]}}", "a": "#" + long},
		"aliases of long text":   {"compose.yaml": aliases},
		"aliases in a base":      {"compose.yaml": "services: {a: {extends: {file: b.yaml, service: web}}}", "b.yaml": aliases},
		"aliases that reset":     {"compose.yaml": web + "x-0: &a0 {k: !reset x}\n" + repeat(18, "x-%d: &a%[1]d [*a%[2]d, *a%[2]d]\n")},
		"an alias in itself":     {"compose.yaml": web + "x-a: &a [*a]"},
		"a long key over much":   {"compose.yaml": web + "? x-" + long + "\n: [" + strings.Repeat("a,", 500) + "]"},
		"a long base used often": {"compose.yaml": web + "---\nservices:\n  s0: {image: web, profiles: [p], command: " + strings.Repeat(long, 9) + "}\n" + repeat(200, "  s%[1]d: {extends: s0}\n")},
		"many documents":         {"compose.yaml": strings.Repeat(web+"---\n", 1000) + web},
		"a chain of extends":     {"compose.yaml": "services:\n  s0: {image: web, profiles: [p]}\n" + repeat(600, "  s%d: {extends: s%d}\n")},
		"ranges of ports":        {"compose.yaml": "services: {web: {image: web, ports: ['1-${N:-20000}/udp']}}"},
		"many listeners":         {"compose.yaml": "services: {web: {image: web, ports: ['2000-4000']}}"},
		"many services":          {"compose.yaml": "services:\n" + repeat(65, "  s%[1]d: {build: .}\n")},
		"dense dependencies":     {"compose.yaml": "services:\n" + dense.String()},
	} {
		t.Run(name, func(t *testing.T) {
			_, err := load(t, compose.Options{}, files)
			assert.ErrorIs(t, err, sandbox.ErrLimit)
		})
	}
}

func TestAMalformedProjectIsAnError(t *testing.T) {
	for name, text := range map[string]string{
		"a number for a file":   "services: {web: {extends: {file: 1, service: base}}}",
		"a base of a bad shape": "services: {web: {extends: {file: base.yaml, service: base}}}",
		"a later include":       "services: {web: {image: web}}\n---\ninclude: [base.yaml]",
		"no number":             "services: {web: {image: web, privileged: true, cpus: 'NaN'}}",
		"many names":            "services: {web: {image: web, networks: {default: {aliases: [" + repeat(2000, "n%[1]d,") + "]}}}}",
		"control codes":         `services: {web: {image: "${A:?\e[2J}"}}`,
	} {
		t.Run(name, func(t *testing.T) {
			_, err := load(t, compose.Options{}, map[string]string{
				"compose.yaml": text, "base.yaml": "services: {base: {image: web}}\nvolumes: {v: 1}",
			})
			require.Error(t, err)
			assert.NotContains(t, err.Error(), "\x1b")
		})
	}
}
