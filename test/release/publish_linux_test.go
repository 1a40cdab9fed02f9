//go:build sandbox_release

package release

import (
	"crypto/rand"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

const module = "github.com/sandbox/sandbox"

// A shell runs commands in a directory, with variables added to the test's own.
type shell struct {
	*testing.T
	dir string
	env []string
}

func (s shell) with(env ...string) shell {
	s.env = slices.Concat(s.env, env)
	return s
}

func (s shell) command(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(s.Context(), args[0], args[1:]...)
	cmd.Dir, cmd.Env = s.dir, append(os.Environ(), s.env...)
	return cmd
}

func (s shell) run(args ...string) string {
	s.Helper()
	return output(s.T, s.command(args...))
}

func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	printed, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", cmd, printed, &stderr)
	return strings.TrimSpace(string(printed))
}

func (s shell) write(name, text string) {
	require.NoError(s, os.WriteFile(filepath.Join(s.dir, name), []byte(text), 0o644))
}

func read(t *testing.T, path string) string {
	text, err := os.ReadFile(path)
	require.NoError(t, err)
	return string(text)
}

// A publication is the working tree as a tagged commit in a repository of its own. It shares
// the machine's module cache, so that no dependency is compiled again, under a version that nothing else has.
type publication struct {
	repository, version, cache string
}

func publish(t *testing.T) publication {
	sh := shell{T: t, dir: testenv.TempDir(t)}
	p := publication{
		repository: sh.dir,
		version:    "v1.0.0-trial" + strings.ToLower(rand.Text()[:8]),
		cache:      sh.run("go", "env", "GOMODCACHE"),
	}
	checkout, err := filepath.Abs("../..")
	require.NoError(t, err)
	sh.run("git", "init", "-q")
	sh.run("git", "--work-tree", checkout, "add", "-A")
	sh.run("git", "-c", "user.name=test", "-c", "user.email=test@example.test", "commit", "-qm", "Trial")
	sh.run("git", "tag", p.version)
	t.Cleanup(func() { p.removeFromCache(t) })
	return p
}

// removeFromCache takes the publication out of the module cache again.
func (p publication) removeFromCache(t *testing.T) {
	paths, _ := filepath.Glob(filepath.Join(p.cache, "cache", "download", module, "@v", p.version+".*"))
	clones, _ := filepath.Glob(filepath.Join(p.cache, "cache", "vcs", "*.info"))
	for _, info := range clones {
		if clone := strings.TrimSuffix(info, ".info"); strings.HasSuffix(read(t, info), module) {
			paths = append(paths, info, clone, clone+".lock")
		}
	}
	for _, path := range append(paths, filepath.Join(p.cache, module+"@"+p.version)) {
		require.NoError(t, hostfs.RemoveAll(path))
	}
}

// byGit returns the variables that make the go command clone the publication in place of the module's real
// repository.
func (p publication) byGit() []string {
	return []string{
		"GOPRIVATE=" + module, "GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + p.repository + ".insteadOf",
		"GIT_CONFIG_VALUE_0=https://" + module,
	}
}

// byArchive returns the variables that make the go command fetch the publication from a proxy, which is a directory.
// The proxy serves the zip that an earlier fetch by git has made.
func (p publication) byArchive(t *testing.T) []string {
	proxy := testenv.TempDir(t)
	sh := shell{T: t, dir: filepath.Join(proxy, module, "@v")}
	require.NoError(t, os.MkdirAll(sh.dir, 0o755))
	for _, suffix := range []string{".zip", ".info", ".mod"} {
		sh.run("cp", filepath.Join(p.cache, "cache", "download", module, "@v", p.version+suffix), ".")
	}
	p.removeFromCache(t)
	sh.write("list", p.version)
	return []string{"GONOSUMDB=" + module, "GOPROXY=file://" + proxy + "," + sh.run("go", "env", "GOPROXY")}
}

// newModule creates a module that has the given files and requires the publication, as the README says.
func (p publication) newModule(t *testing.T, source []string, files map[string]string) shell {
	sh := shell{T: t, dir: testenv.TempDir(t)}.with(source...).with("GOWORK=off", "CGO_ENABLED=0")
	sh.run("go", "mod", "init", "example.test/app")
	sh.run("go", "get", module+"@"+p.version)
	for name, text := range files {
		sh.write(name, text)
	}
	sh.run("go", "mod", "tidy")
	return sh
}

// firstProgram returns the README's first program, changed to use an image that needs no registry.
func firstProgram(t *testing.T, image string) map[string]string {
	program := regexp.MustCompile("(?s)```go\n(package main\n.*?)```").FindStringSubmatch(read(t, "../../README.md"))
	require.NotNil(t, program)
	require.Contains(t, program[1], `"python:3.13-slim"`)
	return map[string]string{"main.go": strings.Replace(program[1], "python:3.13-slim", image, 1)}
}
