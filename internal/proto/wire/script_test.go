package wire

import (
	"context"
	"io"
	"io/fs"
	"strings"
	"time"

	"github.com/sandbox/sandbox/provider"
)

// A scripted guest gives each call an answer in which every field is set.
type scripted struct{}

var (
	someFile = provider.FileInfo{
		Name: "file", Size: 4, Mode: 0o644, ModTime: time.Unix(1_000_000_000, 5), UID: 6, GID: 7,
		LinkTarget: "target", Attributes: map[string]string{"user.name": "value"},
	}
	someExit    = provider.Exit{ExitCode: 137, Signal: provider.SIGKILL, TimedOut: true, OutOfMemory: true}
	someProcess = provider.ProcessInfo{
		ID: 1, PID: 2, Args: []string{"program"}, Label: "label", Terminal: true, Exit: &someExit,
	}
	someSighting = provider.Sighting{
		Kind: provider.Attempted, PID: 2, Parent: 1, UID: new(uint32(6)),
		Path: "/program", Dir: "/dir", Args: []string{"program"}, Count: 3,
	}
	someEvent = provider.FileEvent{Path: "file", Op: provider.FileModeChanged}
)

func writeTree(w provider.TreeWriter) error {
	return w.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir | 0o755, ModTime: time.Unix(1, 0)})
}

type discardTree struct{ provider.TreeWriter }

func (discardTree) Entry(provider.Entry) error { return nil }

func (scripted) Setup(Setup) (IDs, error)     { return IDs{6, 7}, nil }
func (scripted) KillLargest() error           { return provider.ErrNoProcess }
func (scripted) Limit(provider.Limits) error  { return nil }
func (scripted) DiskUsage() (int64, error)    { return 8, nil }
func (scripted) Freeze(context.Context) error { return nil }
func (scripted) Thaw(Thaw) error              { return nil }
func (scripted) PrepareDump() error           { return nil }
func (scripted) Mount(int, string) error      { return nil }
func (scripted) Chown([]Owner) error          { return nil }
func (scripted) IsSampling() bool             { return true }
func (scripted) Close()                       {}

func (scripted) Processes() provider.Processes { return scriptedProcesses{} }
func (scripted) Usage() (provider.Usage, error) {
	return provider.Usage{CPU: 1, Memory: 2, Disk: 3}, nil
}
func (scripted) Walk(_ context.Context, _ Walk, w provider.TreeWriter) error   { return writeTree(w) }
func (scripted) Changes(_ context.Context, _ int, w provider.TreeWriter) error { return writeTree(w) }
func (scripted) Files(context.Context, string) (provider.Files, error)         { return scriptedFiles{}, nil }
func (scripted) Dial(context.Context, int) (HalfCloser, error) {
	return scriptedConn{strings.NewReader("data"), io.Discard}, nil
}

func (scripted) Copy(_ context.Context, _ int, _ string, write func(provider.TreeWriter) error) error {
	return write(discardTree{})
}

func (s scripted) Observe(report func(provider.Sighting)) (Watch, error) {
	go report(someSighting)
	return s, nil
}

func (scripted) OpenEgress(_ Trust, host Host) error {
	_, err := host.Connect(context.Background(), "api.test", 443)
	return err
}

func (scripted) Announce(context.Context, string, []string) error { return nil }

type scriptedConn struct {
	io.Reader
	io.Writer
}

func (scriptedConn) Close() error      { return nil }
func (scriptedConn) CloseWrite() error { return nil }

type scriptedProcesses struct{}

func (scriptedProcesses) Start(context.Context, provider.Command) (provider.ProcessID, provider.Output, error) {
	return 1, &scriptedOutput{
		{Data: []byte("out")}, {Offset: 3, Data: []byte("err"), Stderr: true}, {Offset: 6, Exit: &someExit},
	}, nil
}

func (scriptedProcesses) Attach(context.Context, provider.ProcessID, int64) (provider.Output, error) {
	return &scriptedOutput{{Offset: 6, Exit: &provider.Exit{}}}, nil
}

func (scriptedProcesses) List(context.Context) ([]provider.ProcessInfo, error) {
	return []provider.ProcessInfo{someProcess}, nil
}
func (scriptedProcesses) Input(context.Context, provider.ProcessID, []byte) error { return nil }
func (scriptedProcesses) CloseInput(context.Context, provider.ProcessID) error    { return nil }
func (scriptedProcesses) Kill(context.Context, provider.ProcessID, bool) error    { return nil }
func (scriptedProcesses) Forget(context.Context, provider.ProcessID) error        { return nil }
func (scriptedProcesses) Signal(context.Context, provider.ProcessID, provider.Signal) error {
	return nil
}
func (scriptedProcesses) Resize(context.Context, provider.ProcessID, provider.WindowSize) error {
	return nil
}

type scriptedOutput []provider.Event

func (*scriptedOutput) PID() int     { return 2 }
func (*scriptedOutput) Close() error { return nil }
func (o *scriptedOutput) Next(context.Context) (next provider.Event, _ error) {
	next, *o = (*o)[0], (*o)[1:]
	return next, nil
}

type scriptedFiles struct{}

func drain(r io.Reader) error {
	_, err := io.Copy(io.Discard, r)
	return err
}

func (scriptedFiles) Open(context.Context, string, int64) (io.ReadCloser, provider.FileInfo, error) {
	return io.NopCloser(strings.NewReader("data")), someFile, nil
}
func (scriptedFiles) Write(_ context.Context, _ string, r io.Reader, _ fs.FileMode) error {
	return drain(r)
}
func (scriptedFiles) Unpack(_ context.Context, _ string, r io.Reader) error { return drain(r) }
func (scriptedFiles) Pack(_ context.Context, _ string, w io.Writer) error {
	_, err := io.WriteString(w, "archive")
	return err
}
func (scriptedFiles) Stat(context.Context, string, bool) (provider.FileInfo, error) {
	return someFile, nil
}
func (scriptedFiles) List(context.Context, string) ([]provider.FileInfo, error) {
	return []provider.FileInfo{someFile}, nil
}
func (scriptedFiles) Mkdir(context.Context, string, fs.FileMode) error           { return nil }
func (scriptedFiles) Rename(context.Context, string, string) error               { return nil }
func (scriptedFiles) Remove(context.Context, string, bool) error                 { return nil }
func (scriptedFiles) Chmod(context.Context, string, fs.FileMode) error           { return nil }
func (scriptedFiles) Chown(context.Context, string, int, int) error              { return nil }
func (scriptedFiles) Symlink(context.Context, string, string) error              { return nil }
func (scriptedFiles) Link(context.Context, string, string) error                 { return nil }
func (scriptedFiles) SetAttribute(context.Context, string, string, string) error { return nil }
func (scriptedFiles) Watch(context.Context, string, bool) (provider.Watcher, error) {
	return new(scriptedWatcher), nil
}

type scriptedWatcher struct{ hasTold bool }

func (*scriptedWatcher) Close() error { return nil }
func (w *scriptedWatcher) Next(context.Context) (provider.FileEvent, error) {
	if w.hasTold {
		return provider.FileEvent{}, provider.ErrLimit
	}
	w.hasTold = true
	return someEvent, nil
}
