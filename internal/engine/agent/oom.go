package agent

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/provider"
)

// An oomMarker wraps a guest's processes, and sets Exit.OutOfMemory where the agent cannot know it. It marks an exit
// whose code is that of SIGKILL, if the engine killed anything for lack of memory while the command ran. The code
// counts and not only the signal, since a shell passes on the status of its child.
type oomMarker struct {
	provider.Processes
	kills func() int

	// mu guards runs, and the fields of each.
	mu   sync.Mutex
	runs map[provider.ProcessID]*run
}

// A run is what an oomMarker remembers of one command.
type run struct {
	killsBefore int
	outOfMemory *bool // fixed when the exit is first seen
}

func newOOMMarker(processes provider.Processes, kills func() int) *oomMarker {
	return &oomMarker{Processes: processes, kills: kills, runs: map[provider.ProcessID]*run{}}
}

func (m *oomMarker) Start(ctx context.Context, cmd provider.Command) (provider.ProcessID, provider.Output, error) {
	before := m.kills()
	id, output, err := m.Processes.Start(ctx, cmd)
	if err != nil {
		return 0, nil, err
	}
	m.remember(id, before)
	return id, markedOutput{output, m, id}, nil
}

// remember notes the count of kills from before a command, unless that is known already.
func (m *oomMarker) remember(id provider.ProcessID, killsBefore int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.runs[id] != nil {
		return
	}
	if len(m.runs) > proctable.MaxRunning+proctable.MaxExited {
		delete(m.runs, slices.Min(slices.Collect(maps.Keys(m.runs))))
	}
	m.runs[id] = &run{killsBefore: killsBefore}
}

func (m *oomMarker) Attach(ctx context.Context, id provider.ProcessID, offset int64) (provider.Output, error) {
	output, err := m.Processes.Attach(ctx, id, offset)
	if err != nil {
		return nil, err
	}
	m.remember(id, m.kills()) // an earlier host may have started the command
	return markedOutput{output, m, id}, nil
}

func (m *oomMarker) List(ctx context.Context) ([]provider.ProcessInfo, error) {
	list, err := m.Processes.List(ctx)
	for _, process := range list {
		m.mark(process.ID, process.Exit)
	}
	return list, err
}

func (m *oomMarker) Forget(ctx context.Context, id provider.ProcessID) error {
	m.mu.Lock()
	delete(m.runs, id)
	m.mu.Unlock()
	return m.Processes.Forget(ctx, id)
}

// mark sets exit.OutOfMemory, the same way each time that the exit is seen. exit may be nil.
func (m *oomMarker) mark(id provider.ProcessID, exit *provider.Exit) {
	if exit == nil || exit.TimedOut || exit.ExitCode != provider.Killed(provider.SIGKILL).ExitCode {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if r := m.runs[id]; r != nil {
		if r.outOfMemory == nil {
			r.outOfMemory = new(m.kills() > r.killsBefore)
		}
		exit.OutOfMemory = *r.outOfMemory
	}
}

// A markedOutput marks the exit at the end of a command's output.
type markedOutput struct {
	provider.Output
	marker *oomMarker
	id     provider.ProcessID
}

func (o markedOutput) Next(ctx context.Context) (provider.Event, error) {
	event, err := o.Output.Next(ctx)
	o.marker.mark(o.id, event.Exit)
	return event, err
}
