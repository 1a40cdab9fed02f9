package specfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
)

const (
	asYAML = `# a comment
isolation: [User-Kernel, MICROVM]
image: dir:rootfs
env: {PORT: 8080, DEBUG: no, NOTE: "a/b 😀"}
limits:
  memory: 512M
  cpus: 0.5
  disk: Unlimited
lifetime: 90
egress:
  allow: ["*.a.test"]
  secrets: [{name: KEY, for: [x.a.test], fromFile: key}]
binds:
  - {host: src, guest: /src, writable: true}
`
	asJSON = `{
	"isolation": "user-kernel, microvm",
	"image": "dir:rootfs",
	"env": {"PORT": "8080", "DEBUG": "no", "NOTE": "a\/b \ud83d\ude00"},
	"limits": {"memory": "0.5 GiB", "cpus": 0.5, "disk": "unlimited"},
	"lifetime": "1m30s",
	"egress": {"allow": ["*.a.test"], "secrets": [{"name": "KEY", "for": ["x.a.test"], "fromFile": "key"}]},
	"binds": [{"host": "src", "guest": "/src", "writable": true}]
}`
)

func load(t *testing.T, dir, text string) (sandbox.Spec, error) {
	path := filepath.Join(dir, "spec")
	require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	spec, _, err := LoadSpec(path)
	return spec, err
}

func TestEveryWayOfSavingReadsTheSame(t *testing.T) {
	dir := t.TempDir()
	want := sandbox.Spec{
		Isolation: sandbox.UserKernel | sandbox.MicroVM, Image: "dir:" + filepath.Join(dir, "rootfs"),
		Env:    map[string]string{"PORT": "8080", "DEBUG": "no", "NOTE": "a/b 😀"},
		Limits: sandbox.Limits{Memory: 512 << 20, CPUs: 0.5, Disk: sandbox.Unlimited}, Lifetime: 90 * time.Second,
		Egress: egress.Policy{Allow: []string{"*.a.test"}, Secrets: []egress.Secret{
			{Name: "KEY", For: []string{"x.a.test"}, Source: egress.File(filepath.Join(dir, "key"))},
		}},
		Binds: []sandbox.Bind{{Host: filepath.Join(dir, "src"), Guest: "/src", Writable: true}},
	}
	for _, clean := range []string{asYAML, asJSON, "---\n" + asYAML + "---\n"} {
		wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
		require.NoError(t, err)
		for _, text := range []string{clean, "\ufeff" + clean, strings.ReplaceAll(clean, "\n", "\r\n"), wide} {
			got, err := load(t, dir, text)
			require.NoError(t, err)
			assert.Equal(t, want, got)
		}
	}
}

func TestAMistakeIsNamedWithItsLine(t *testing.T) {
	for text, want := range map[string]string{
		"image: a\nlimits:\n  memroy: 1G":    `line 3: unknown key "memroy"`,
		"binds:\n- host: a\n  gest: b":       `line 3: unknown key "gest"`,
		"env: &a {A: b}\nlimits: *a":         `line 1: unknown key "A"`,
		"\nbinds: {host: a}":                 "line 2: expected a list",
		"\nlimits: 1G":                       "line 2: expected keys and values",
		"\nimage: [a]":                       "line 2: expected a single value",
		"\nfrom: {a: b}":                     "line 2: expected a single value",
		"just words":                         "line 1: expected keys and values",
		`{"Image": "a"}`:                     `line 1: unknown key "Image"`,
		"\nisolation: docker":                `line 2: unknown isolation "docker": choose from container,`,
		"limits: {memory: lots}":             `line 1: "lots" is not a size`,
		"limits: {memory: 0}":                `line 1: "0" is not a size`,
		"limits: {processes: 1.5}":           `line 1: "1.5" is not a positive whole number`,
		"lifetime: soon":                     `line 1: "soon" is not a duration`,
		"env: [A=1]":                         "line 1: expected keys and values",
		"image: a\nimage: b":                 `line 2: the key "image" is on line 1 already`,
		"pull: maybe":                        "line 1: expected true or false",
		"version: one":                       "line 1: the version is that of the file's format; write 1",
		"image: a\nlimits:\n\tcpus: 1":       "not valid YAML or JSON: line 3:",
		"Save this:\n```yaml\nimage: a\n```": "not valid YAML or JSON: line 2:",
		"```json\n" + asJSON + "\n```":       "not valid YAML or JSON",
		"image:\u00a0a\nuser: b":             "not valid YAML or JSON: line 2:",
		"// mine\n" + asJSON:                 "not valid YAML or JSON",
		"image: a\n---\nimage: b":            "line 2: a second document",
		"# nothing":                          "the file is empty",
	} {
		_, err := load(t, t.TempDir(), text)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), "specfile.", "no Go type is named")
	}
}

func TestANewerVersionIsRefusedBeforeItsKeys(t *testing.T) {
	for _, into := range []any{new(Spec), new(Server)} {
		err := unmarshal([]byte("later: key\nversion: 2"), into)
		require.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "the file has version 2, and this release reads up to 1; upgrade")
	}
}

func TestAPoolsSizeIsAWholeNumber(t *testing.T) {
	var server Server
	require.NoError(t, unmarshal([]byte(`templates: {a: {pool: {min: 0, max: "8"}}}`), &server))
	assert.Equal(t, Pool{Max: 8}, server.Templates["a"].Pool)
	assert.ErrorContains(t, unmarshal([]byte("templates: {a: {pool: {min: 1.5}}}"), &server),
		`line 1: "1.5" is not a whole number`)
}

func TestLimits(t *testing.T) {
	keys := func(n int, value string) string {
		var all strings.Builder
		for i := range n {
			fmt.Fprintf(&all, "k%d: %s, ", i, value)
		}
		return all.String()
	}
	for text, want := range map[string]string{
		strings.Repeat("#", maxFile+1):        "larger than 1 MiB",
		"env: {" + keys(maxKeys+1, "a") + "}": "more than 4096 keys",
		"egress: {allow: &a [" + strings.Repeat("a,", 10_000) + "], groups: {" + keys(4000,
			"*a") + "}}": "aliases expand to more than 4 MiB",
		"isolation: &a [*a]": "aliases expand to more than 4 MiB",
	} {
		_, err := load(t, t.TempDir(), text)
		require.ErrorIs(t, err, sandbox.ErrLimit)
		assert.ErrorContains(t, err, want)
	}
	spec, err := load(t, t.TempDir(), "env: &a {"+keys(maxKeys, "a")+"}\nlabels: *a")
	require.NoError(t, err)
	assert.Len(t, spec.Labels, maxKeys)
}

func TestAZeroThatIsWrittenIsNotAnAbsentKey(t *testing.T) {
	var written Spec
	const text = `{allowNewPrivileges: false, lifetime: 0, idleTimeout: 0s, user: "", dir: "", binds: []}`
	require.NoError(t, unmarshal([]byte(text), &written))
	spec, err := written.In(".")
	require.NoError(t, err)
	all := sandbox.ResetNewPrivileges | sandbox.ResetLifetime | sandbox.ResetIdleTimeout |
		sandbox.ResetUser | sandbox.ResetDir
	assert.Equal(t, sandbox.Spec{Reset: all, Binds: []sandbox.Bind{}}, spec)
}
