package providertest

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

// maxWait is how long the suite waits before it reports a hang. It is enough for the slowest machine.
const maxWait = 2 * time.Minute

// An env is one case's view of the suite.
type env struct {
	*testing.T
	*suite
	// ctx ends a case that hangs.
	ctx context.Context
}

// newEnv returns the env of the case that t runs.
func (s *suite) newEnv(t *testing.T) *env {
	// A case may start twenty sandboxes, and an emulated host takes over half a minute for each.
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(s.scaled(7, 30))*maxWait)
	t.Cleanup(cancel)
	return &env{t, s, ctx}
}

// withDefaults returns spec with the engine's isolation, and with the suite's image if spec names none.
func (e *env) withDefaults(spec sandbox.Spec) sandbox.Spec {
	spec.Isolation = e.Provider.Isolation()
	spec.Image = cmp.Or(spec.Image, e.image)
	return spec
}

// testSandbox is a sandbox with helper methods that fail the test on an error.
type testSandbox struct {
	sandbox.Sandbox
	*env
	files sandbox.Files
}

// create creates a sandbox in the suite's manager, and closes it when the case ends.
func (e *env) create(spec sandbox.Spec) testSandbox {
	e.Helper()
	return e.createIn(e.manager, spec)
}

// createIn is like create, in the manager m.
func (e *env) createIn(m *sandbox.Manager, spec sandbox.Spec) testSandbox {
	e.Helper()
	sb, err := m.Create(e.ctx, e.withDefaults(spec))
	require.NoError(e, err)
	return e.wrap(sb)
}

// wrap adds the helper methods to sb, and closes sb when the case ends.
func (e *env) wrap(sb sandbox.Sandbox) testSandbox {
	e.Cleanup(func() { assert.NoError(e, sb.Close()) })
	return testSandbox{sb, e, sb.Files()}
}

// createDefault creates a sandbox from an empty spec.
func (e *env) createDefault() testSandbox { return e.create(sandbox.Spec{}) }

// guest returns a command that runs the suite's program, internal/guest, with args.
func guest(args ...string) sandbox.Cmd { return sandbox.Cmd{Args: append([]string{"guest"}, args...)} }

// shell returns a command that runs script in sh.
func shell(script string) sandbox.Cmd { return sandbox.Cmd{Args: []string{"sh", "-c", script}} }

// run runs a command to its end, whatever its exit status.
func (b testSandbox) run(cmd sandbox.Cmd) sandbox.Result {
	b.Helper()
	result, err := b.Exec(b.ctx, cmd)
	require.NoError(b, err, "%q", cmd.Args)
	return result
}

// output runs a command that must succeed, and returns its output without the last newline.
func (b testSandbox) output(cmd sandbox.Cmd) string {
	b.Helper()
	result := b.run(cmd)
	require.Zero(b, result.ExitCode, "%q: %s", cmd.Args, result.Stderr)
	return strings.TrimSuffix(string(result.Stdout), "\n")
}

// stderrOfFailure runs a command that must exit with a failure, and returns its standard error.
func (b testSandbox) stderrOfFailure(cmd sandbox.Cmd) string {
	b.Helper()
	result := b.run(cmd)
	require.NotZero(b, result.ExitCode, "%q: %s", cmd.Args, result.Stdout)
	return string(result.Stderr)
}

// execError runs a command for which Exec must return an error, and returns that error.
func (b testSandbox) execError(cmd sandbox.Cmd) error {
	b.Helper()
	_, err := b.Exec(b.ctx, cmd)
	require.Error(b, err, "%q", cmd.Args)
	return err
}

// startAndAwait starts a command, and waits until the command has printed "start".
func (b testSandbox) startAndAwait(cmd sandbox.Cmd) (*sandbox.Process, *syncBuffer) {
	b.Helper()
	out := new(syncBuffer)
	cmd.Stdout = out
	p, err := b.Start(b.ctx, cmd)
	require.NoError(b, err)
	if !waitUntil(func() bool { return strings.Contains(out.String(), "start") }) {
		b.Fatalf("%q did not start, and printed %q: %s", cmd.Args, out, b.diagnose(p))
	}
	return p, out
}

// diagnose says whether p has ended, p is stuck, or the whole guest is stuck.
func (b testSandbox) diagnose(p *sandbox.Process) string {
	moment, cancel := context.WithTimeout(b.ctx, time.Second)
	defer cancel()
	if result, err := p.Wait(moment); err == nil || moment.Err() == nil {
		return fmt.Sprintf("it ended with %+v and error %v", result, err)
	}
	ctx, cancel := context.WithTimeout(b.ctx, maxWait/4)
	defer cancel()
	usage, _ := b.Usage(ctx) // not every provider measures
	if _, err := b.files.Stat(ctx, "/"); err != nil {
		return fmt.Sprintf("the guest uses %+v, and does not answer: %v", usage, err)
	}
	return fmt.Sprintf("it still runs, in a guest that uses %+v and answers", usage)
}

func (b testSandbox) wait(p *sandbox.Process) sandbox.Result {
	b.Helper()
	result, err := p.Wait(b.ctx)
	require.NoError(b, err)
	return result
}

func (b testSandbox) write(path, text string) {
	b.Helper()
	require.NoError(b, b.files.WriteFile(b.ctx, path, []byte(text), 0))
}

func (b testSandbox) read(path string) string {
	b.Helper()
	data, err := b.files.ReadFile(b.ctx, path)
	require.NoError(b, err)
	return string(data)
}

func (b testSandbox) lstat(path string) sandbox.FileInfo {
	b.Helper()
	info, err := b.files.Lstat(b.ctx, path)
	require.NoError(b, err)
	return info
}

// listNames returns the names of the entries in dir.
func (b testSandbox) listNames(dir string) (names []string) {
	b.Helper()
	list, err := b.files.List(b.ctx, dir)
	require.NoError(b, err)
	for _, info := range list {
		names = append(names, info.Name)
	}
	return names
}

// eventually waits until done returns true, and fails the case after maxWait.
func (e *env) eventually(what string, done func() bool) {
	e.Helper()
	require.True(e, waitUntil(done), "gave up waiting until %s", what)
}

// waitUntil polls done, and reports whether it returned true within maxWait.
func waitUntil(done func() bool) bool {
	for deadline := time.Now().Add(maxWait); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// syncBuffer is a buffer that may be read while it is written.
type syncBuffer struct {
	mu   sync.Mutex // guards text
	text bytes.Buffer
}

func (t *syncBuffer) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *syncBuffer) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

// writerFunc makes an io.Writer of a function.
type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// readerFunc makes an io.Reader of a function.
type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
