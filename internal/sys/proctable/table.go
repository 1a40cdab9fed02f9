// Package proctable keeps a sandbox's processes and their output. It implements
// [provider.Processes] once, over whatever can spawn a child.
package proctable

import (
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxRunning is how many commands may run at once.
	MaxRunning = 1024
	// MaxExited is how many exited processes are kept for a later Attach.
	MaxExited = 64
	// MaxListed bounds the bytes of all processes' arguments and labels, so that they can always be listed.
	MaxListed = 6 << 20
)

// A Spawner starts a command whose output goes to stdout and stderr.
type Spawner func(ctx context.Context, cmd provider.Command, stdout, stderr io.Writer) (Child, error)

// A Child is a process that a [Spawner] started. Its methods mean what those of
// [provider.Processes] do.
type Child interface {
	PID() int
	Input(ctx context.Context, data []byte) error
	CloseInput() error
	Signal(sig provider.Signal) error
	Resize(size provider.WindowSize) error
	Kill(ctx context.Context) error
	// Wait is called once. It returns after the last write of output.
	Wait() provider.Exit
}

// A Table is the processes of one sandbox.
type Table struct {
	spawn   Spawner
	waiters sync.WaitGroup
	mayHold atomic.Bool

	mu          sync.Mutex // guards the fields below, and each process's info.Exit
	lastID      provider.ProcessID
	running     int
	listedBytes int
	processes   map[provider.ProcessID]*process
	exited      []provider.ProcessID // oldest first
	closed      error
}

// A process is a [Child] with its description and its output.
type process struct {
	Child
	info     provider.ProcessInfo
	output   *outputLog
	timedOut atomic.Bool
}

// New returns an empty table.
func New(spawn Spawner) *Table {
	return &Table{spawn: spawn, processes: map[provider.ProcessID]*process{}}
}

// Start implements [provider.Processes].
func (t *Table) Start(ctx context.Context, cmd provider.Command) (provider.ProcessID, provider.Output, error) {
	size := sizeOf(cmd.Args, cmd.Label)
	if err := t.reserve(size); err != nil {
		return 0, nil, err
	}
	log := newOutputLog(&t.mayHold)
	output := log.attach(0)
	child, err := t.spawn(ctx, cmd, logWriter{log, false}, logWriter{log, true})

	t.mu.Lock()
	defer t.mu.Unlock()
	if err != nil {
		t.running--
		t.listedBytes -= size
		t.waiters.Done()
		return 0, nil, err
	}
	if t.closed != nil {
		log.fail(t.closed)
	}
	t.lastID++
	output.pid = child.PID()
	p := &process{Child: child, output: log, info: provider.ProcessInfo{
		ID: t.lastID, PID: child.PID(), Args: cmd.Args, Label: cmd.Label, Terminal: cmd.Terminal != nil,
	}}
	t.processes[p.info.ID] = p
	go t.wait(p)
	return p.info.ID, output, nil
}

// sizeOf returns an upper bound on the bytes that a process takes in a listing.
func sizeOf(args []string, label string) int {
	size := 256 + len(label)
	for _, arg := range args {
		size += 8 + len(arg)
	}
	return size
}

// reserve counts one more running process, of this size in a listing. It forgets exited processes to make room.
func (t *Table) reserve(size int) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed != nil {
		return t.closed
	}
	if t.running >= MaxRunning {
		return fmt.Errorf("%w: %d commands are running", provider.ErrLimit, t.running)
	}
	held := t.listedBytes
	for _, id := range t.exited {
		held -= sizeOf(t.processes[id].info.Args, t.processes[id].info.Label)
	}
	if held+size > MaxListed {
		return fmt.Errorf("%w: the arguments and labels of the running commands may take %d MiB", provider.ErrLimit,
			MaxListed>>20)
	}
	for t.listedBytes+size > MaxListed {
		t.forgetLocked(t.exited[0])
	}
	t.running++
	t.listedBytes += size
	t.waiters.Add(1)
	return nil
}

// wait records the exit of p, and forgets the oldest exited process if there are too many.
func (t *Table) wait(p *process) {
	defer t.waiters.Done()
	exit := p.Wait()
	exit.TimedOut = p.timedOut.Load() && exit.Signal == provider.SIGKILL
	exit.OutOfMemory = exit.OutOfMemory && !exit.TimedOut

	t.mu.Lock()
	defer t.mu.Unlock()
	t.running--
	p.info.Exit = &exit
	p.output.end(exit)
	t.exited = append(t.exited, p.info.ID)
	if len(t.exited) > MaxExited {
		t.forgetLocked(t.exited[0])
	}
}

// forgetLocked drops an exited process from the table.
func (t *Table) forgetLocked(id provider.ProcessID) {
	if p := t.processes[id]; p != nil {
		t.listedBytes -= sizeOf(p.info.Args, p.info.Label)
	}
	delete(t.processes, id)
	t.exited = slices.DeleteFunc(t.exited, func(other provider.ProcessID) bool { return other == id })
}

// HoldOutput says whether a reader whose session has ended keeps its place, until its process has a new reader or
// [Table.ReleaseOutput] is called.
func (t *Table) HoldOutput(on bool) {
	t.mayHold.Store(on)
	if !on {
		t.ReleaseOutput()
	}
}

// ReleaseOutput closes the readers that are held.
func (t *Table) ReleaseOutput() {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.processes {
		p.output.update(p.output.dropHeldLocked)
	}
}

// Fail makes every later call, and every reader, return cause.
func (t *Table) Fail(cause error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed == nil {
		t.closed = cause
	}
	for _, p := range t.processes {
		p.output.fail(t.closed)
	}
}

// Wait returns when all children have exited, which the caller must bring
// about after Fail.
func (t *Table) Wait() { t.waiters.Wait() }

func (t *Table) find(id provider.ProcessID) (p *process, running bool, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed != nil {
		return nil, false, t.closed
	}
	p, ok := t.processes[id]
	if !ok {
		return nil, false, provider.ErrNoProcess
	}
	return p, p.info.Exit == nil, nil
}

// ifRunning calls act without the lock, or returns ErrNoProcess if the process has exited.
func (t *Table) ifRunning(id provider.ProcessID, act func(*process) error) error {
	p, running, err := t.find(id)
	if err != nil {
		return err
	}
	if !running {
		return provider.ErrNoProcess
	}
	return act(p)
}

// Attach implements [provider.Processes].
func (t *Table) Attach(_ context.Context, id provider.ProcessID, offset int64) (provider.Output, error) {
	p, _, err := t.find(id)
	if err != nil {
		return nil, err
	}
	output := p.output.attach(offset)
	output.pid = p.info.PID
	return output, nil
}

// List implements [provider.Processes].
func (t *Table) List(context.Context) ([]provider.ProcessInfo, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed != nil {
		return nil, t.closed
	}
	var list []provider.ProcessInfo
	for _, id := range slices.Sorted(maps.Keys(t.processes)) {
		p := t.processes[id]
		info := p.info
		info.Offset = p.output.written()
		list = append(list, info)
	}
	return list, nil
}

// Input implements [provider.Processes].
func (t *Table) Input(ctx context.Context, id provider.ProcessID, data []byte) error {
	return t.ifRunning(id, func(p *process) error { return p.Input(ctx, data) })
}

// CloseInput implements [provider.Processes].
func (t *Table) CloseInput(_ context.Context, id provider.ProcessID) error {
	return t.ifRunning(id, (*process).CloseInput)
}

// Signal implements [provider.Processes].
func (t *Table) Signal(_ context.Context, id provider.ProcessID, sig provider.Signal) error {
	return t.ifRunning(id, func(p *process) error { return p.Signal(sig) })
}

// Resize implements [provider.Processes].
func (t *Table) Resize(_ context.Context, id provider.ProcessID, size provider.WindowSize) error {
	return t.ifRunning(id, func(p *process) error { return p.Resize(size) })
}

// Kill implements [provider.Processes].
func (t *Table) Kill(ctx context.Context, id provider.ProcessID, timedOut bool) error {
	return t.ifRunning(id, func(p *process) error {
		if timedOut {
			p.timedOut.Store(true)
		}
		p.output.release()
		return p.Kill(ctx)
	})
}

// Forget implements [provider.Processes].
func (t *Table) Forget(_ context.Context, id provider.ProcessID) error {
	_, running, err := t.find(id)
	if err != nil {
		return err
	}
	if running {
		return fmt.Errorf("process %d is still running", id)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.forgetLocked(id)
	return nil
}
