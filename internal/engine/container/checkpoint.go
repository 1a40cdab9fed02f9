//go:build linux

package container

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// checkpointState is the State of a checkpoint: what a restore must set up as it was before.
type checkpointState struct {
	FirstID int `json:"firstId"`
	// Agent is the digest of the agent that the guest runs.
	Agent   string          `json:"agent"`
	Runtime json.RawMessage `json:"runtime"`
}

// Checkpoint implements [provider.Checkpointer].
func (s *Sandbox) Checkpoint(ctx context.Context, dir string, save func(provider.Checkpoint) error) error {
	create := func(name string) (io.WriteCloser, error) { return createNew(filepath.Join(dir, name), 0o644) }
	return s.checkpoint(ctx, dir, create, save)
}

// checkpoint has the runtime write a checkpoint for dir, and adds the agent with create.
func (s *Sandbox) checkpoint(
	ctx context.Context, dir string, create provider.CreateFunc, save func(provider.Checkpoint) error,
) (err error) {
	have, err := s.Launch.currentNeeds(ctx)
	if err != nil {
		return err
	}
	// A runtime that is interrupted may leave the guest stopped. Close still ends it.
	ctx = context.WithoutCancel(ctx)
	undo, err := s.makeRoomForCheckpoint(dir)
	if err != nil {
		return err
	}
	defer func() {
		undoErr := undo()
		err = errors.Join(err, undoErr)
	}()
	checkpoint, err := s.runtime.Checkpoint(ctx, s, dir)
	if err != nil {
		return err
	}
	// The agent is read through the supervisor, since the installed file may have been replaced.
	agentDigest, err := packAgent(s.Supervisor.HostPath(supervisor.Agent), create)
	if err != nil {
		return err
	}
	checkpoint.Needs = have
	state := checkpointState{FirstID: s.Launch.Plan.FirstID, Agent: agentDigest, Runtime: checkpoint.State}
	if checkpoint.State, err = json.Marshal(state); err != nil {
		return err
	}
	return save(checkpoint)
}

// currentNeeds describes everything outside a checkpoint that its processes map or depend on, as it is now. See
// package needs.
func (l *Launch) currentNeeds(ctx context.Context) (map[string]string, error) {
	have := needs.OfHost(l.Version)
	have["running as root"] = fmt.Sprint(l.Privileged)
	if l.SharesKernel {
		have["kernel"] = needs.Kernel()
	}
	var err error
	if l.image.Mutable {
		have["the image's directory"], err = hostfs.TreeState(ctx, l.image.Layers[0])
	}
	return have, err
}
