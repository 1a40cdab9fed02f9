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

// patience tells a hang from an answer, on the slowest machine.
const patience = 2 * time.Minute

// An env is one case's view of the suite.
type env struct {
	*testing.T
	*suite
	// ctx ends a case that hangs.
	ctx context.Context
}

func (s *suite) newEnv(t *testing.T) *env {
	// A case may start twenty sandboxes, and an emulated host takes over half a minute for each.
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(s.scaled(7, 30))*patience)
	t.Cleanup(cancel)
	return &env{t, s, ctx}
}

func (e *env) complete(spec sandbox.Spec) sandbox.Spec {
	spec.Isolation, spec.Image = e.Provider.Isolation(), cmp.Or(spec.Image, e.image)
	return spec
}

// A box is a sandbox whose helpers fail the test.
type box struct {
	sandbox.Sandbox
	*env
	files sandbox.Files
}

func (e *env) create(spec sandbox.Spec) box {
	e.Helper()
	return e.createIn(e.manager, spec)
}

func (e *env) createIn(m *sandbox.Manager, spec sandbox.Spec) box {
	e.Helper()
	sb, err := m.Create(e.ctx, e.complete(spec))
	require.NoError(e, err)
	return e.wrap(sb)
}

func (e *env) wrap(sb sandbox.Sandbox) box {
	e.Cleanup(func() { assert.NoError(e, sb.Close()) })
	return box{sb, e, sb.Files()}
}

func (e *env) plain() box { return e.create(sandbox.Spec{}) }

func guest(args ...string) sandbox.Cmd { return sandbox.Cmd{Args: append([]string{"guest"}, args...)} }

func shell(script string) sandbox.Cmd { return sandbox.Cmd{Args: []string{"sh", "-c", script}} }

func (b box) run(cmd sandbox.Cmd) sandbox.Result {
	b.Helper()
	result, err := b.Exec(b.ctx, cmd)
	require.NoError(b, err, "%q", cmd.Args)
	return result
}

// output runs a command that must succeed, and returns its output without the last newline.
func (b box) output(cmd sandbox.Cmd) string {
	b.Helper()
	result := b.run(cmd)
	require.Zero(b, result.ExitCode, "%q: %s", cmd.Args, result.Stderr)
	return strings.TrimSuffix(string(result.Stdout), "\n")
}

// failure runs a command that must fail, and returns its complaint.
func (b box) failure(cmd sandbox.Cmd) string {
	b.Helper()
	result := b.run(cmd)
	require.NotZero(b, result.ExitCode, "%q: %s", cmd.Args, result.Stdout)
	return string(result.Stderr)
}

func (b box) refusal(cmd sandbox.Cmd) error {
	b.Helper()
	_, err := b.Exec(b.ctx, cmd)
	require.Error(b, err, "%q", cmd.Args)
	return err
}

// started runs a command until it has printed "start".
func (b box) started(cmd sandbox.Cmd) (*sandbox.Process, *transcript) {
	b.Helper()
	out := new(transcript)
	cmd.Stdout = out
	p, err := b.Start(b.ctx, cmd)
	require.NoError(b, err)
	if !waitUntil(func() bool { return strings.Contains(out.String(), "start") }) {
		b.Fatalf("%q did not start, and printed %q: %s", cmd.Args, out, b.diagnose(p))
	}
	return p, out
}

// diagnose tells a process that has ended from one that is stuck, and that from a guest that is.
func (b box) diagnose(p *sandbox.Process) string {
	moment, cancel := context.WithTimeout(b.ctx, time.Second)
	defer cancel()
	if result, err := p.Wait(moment); err == nil || moment.Err() == nil {
		return fmt.Sprintf("it ended with %+v and error %v", result, err)
	}
	ctx, cancel := context.WithTimeout(b.ctx, patience/4)
	defer cancel()
	usage, _ := b.Usage(ctx) // not every provider measures
	if _, err := b.files.Stat(ctx, "/"); err != nil {
		return fmt.Sprintf("the guest uses %+v, and does not answer: %v", usage, err)
	}
	return fmt.Sprintf("it still runs, in a guest that uses %+v and answers", usage)
}

func (b box) wait(p *sandbox.Process) sandbox.Result {
	b.Helper()
	result, err := p.Wait(b.ctx)
	require.NoError(b, err)
	return result
}

func (b box) write(path, text string) {
	b.Helper()
	require.NoError(b, b.files.WriteFile(b.ctx, path, []byte(text), 0))
}

func (b box) read(path string) string {
	b.Helper()
	data, err := b.files.ReadFile(b.ctx, path)
	require.NoError(b, err)
	return string(data)
}

func (b box) lstat(path string) sandbox.FileInfo {
	b.Helper()
	info, err := b.files.Lstat(b.ctx, path)
	require.NoError(b, err)
	return info
}

func (b box) names(dir string) (names []string) {
	b.Helper()
	list, err := b.files.List(b.ctx, dir)
	require.NoError(b, err)
	for _, info := range list {
		names = append(names, info.Name)
	}
	return names
}

func (e *env) eventually(what string, done func() bool) {
	e.Helper()
	require.True(e, waitUntil(done), "gave up waiting until %s", what)
}

func waitUntil(done func() bool) bool {
	for deadline := time.Now().Add(patience); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// A transcript is a buffer that may be read while it is written.
type transcript struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) String() string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.String()
}

type writerFunc func([]byte) (int, error)

func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }
